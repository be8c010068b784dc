#include <Python.h>

#define JOIN_TOKENS(a, b) a##b
#define JOIN(a, b) JOIN_TOKENS(a, b)

int get_answer();
const char* get_baseline_name();
const char* get_avx2_name();
const char* get_avx512_name();

static PyObject* instruction_set(PyObject*, PyObject*) {
#if defined(TALU_WITH_AVX512)
  return PyUnicode_FromString(get_avx512_name());
#elif defined(TALU_WITH_AVX2)
  return PyUnicode_FromString(get_avx2_name());
#else
  return PyUnicode_FromString(get_baseline_name());
#endif
}

static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(get_answer()); }

// Per dtype, the TALU_DTYPE_MASK of the CUDA library that serves it.
static int masks[4];

static PyObject* set_backend(PyObject*, PyObject* arguments) {
  int is_cuda, dtype;
  unsigned long long address;
  if (!PyArg_ParseTuple(arguments, "piK", &is_cuda, &dtype, &address)) return nullptr;
  if (is_cuda) masks[dtype] = *reinterpret_cast<const int*>(address);
  Py_RETURN_NONE;
}

static PyObject* get_masks(PyObject*, PyObject*) {
  return Py_BuildValue("iiii", masks[0], masks[1], masks[2], masks[3]);
}

static PyMethodDef methods[] = {{"instruction_set", instruction_set, METH_NOARGS},
                                {"answer", answer, METH_NOARGS},
                                {"set_backend", set_backend, METH_VARARGS},
                                {"get_masks", get_masks, METH_NOARGS},
                                {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stub", nullptr, 0, methods};

PyMODINIT_FUNC JOIN(PyInit_, TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }

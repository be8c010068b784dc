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

static PyMethodDef methods[] = {
    {"instruction_set", instruction_set, METH_NOARGS}, {"answer", answer, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stub", nullptr, 0, methods};

PyMODINIT_FUNC JOIN(PyInit_, TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }

"""Random autograd programs. A seed gives one program, which runs with the ops or their formulas."""

import random
from dataclasses import dataclass

import torch


@dataclass
class Storage:
    """What the aliases of one tensor share."""

    is_saved: bool = False  # An op may have saved it for backward.
    is_writable: bool = True


@dataclass(eq=False)
class Variable:
    tensor: torch.Tensor
    storage: Storage
    is_view: bool
    was_created_with_grad: bool


class Program:
    """Draws and runs one statement at a time. No draw depends on a computed value.

    Attributes:
        results: the values and gradients to compare, by name.
        statements: a description of each statement, for the failure message.
        has_overwritten_saved_tensor: whether backward may raise autograd's in-place error.
    """

    def __init__(self, seed, device, uses_formulas):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.device, self.uses_formulas = device, uses_formulas
        self.variables, self.leaves, self.buffers, self.retained = [], [], [], []
        self.results, self.statements = {}, []
        self.may_overwrite_saved_tensors = self.draw_bool(0.15)
        self.has_overwritten_saved_tensor = False

    def draw_bool(self, probability=0.5):
        return self.random.random() < probability

    def draw_tensor(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).to(self.device)

    def draw_leaf(self, *shape):
        self.leaves.append(self.draw_tensor(*shape).requires_grad_(self.draw_bool(0.8)))
        return self.leaves[-1]

    def draw_buffer(self, size):
        self.buffers.append(self.draw_tensor(size).abs() + 0.5)
        return self.buffers[-1]

    def draw_input(self, *shape):
        """A new variable in a random dense layout."""
        order = list(range(len(shape)))
        if self.draw_bool():
            order = self.random.choice([[0, *order[2:], 1], self.random.sample(order, len(order))])
        tensor = torch.empty_permuted(shape, order, dtype=torch.float64, device=self.device)
        self.statements.append(f"v{len(self.variables)} = input({shape}, order={order})")
        return self.add_variable(tensor.copy_(self.draw_leaf(*shape)))

    def draw_operand(self, variable):
        """A second operand: any variable of the same shape, itself included, or a new one."""
        shape = variable.tensor.shape
        if self.draw_bool():
            operand = self.random.choice([v for v in self.variables if v.tensor.shape == shape])
        else:
            operand = self.draw_input(*shape)
        operand.storage.is_saved = True
        self.statements.append(f"operand: v{self.variables.index(operand)}")
        if self.draw_bool(0.2):
            return operand.tensor.narrow(self.random.randrange(len(shape)), 0, 1)
        return operand.tensor

    def add_variable(self, tensor, base=None):
        storage = Storage() if base is None else base.storage
        self.variables.append(Variable(tensor, storage, base is not None, tensor.requires_grad))
        return self.variables[-1]

    def acquire_for_write(self, variable):
        """Return whether the program may overwrite ``variable``."""
        storage = variable.storage
        if not storage.is_writable or (storage.is_saved and not self.may_overwrite_saved_tensors):
            return False
        if not variable.was_created_with_grad:
            # If its base has gained a grad_fn, PyTorch treats it as a leaf until this read.
            _ = variable.tensor.grad_fn
        self.has_overwritten_saved_tensor |= storage.is_saved
        return True

    def run_statement(self, statement):
        variable = self.random.choice([self.variables[-1], self.random.choice(self.variables)])
        index, count = self.variables.index(variable), len(self.variables)
        self.statements.append(f"{statement.__name__}(v{index}), with {count} variables")
        statement(self, variable)

    def run(self, op, other_ops):
        """Run a program that calls ``op``, and return its results."""
        rank = self.random.choice([2, 3, 4, 4, 5])
        self.draw_input(*(self.random.choice([2, 3, 4, 5]) for _ in range(rank)))
        for _ in range(self.random.randint(1, 2)):
            for _ in range(self.random.randint(0, 4)):
                self.run_statement(self.random.choice([*STATEMENTS, self.random.choice(other_ops)]))
            self.run_statement(op)
        for _ in range(self.random.randint(0, 3)):
            self.run_statement(self.random.choice(STATEMENTS))
        self.run_backward()
        return self.results

    def draw_loss(self):
        """A loss that reads some variables, so that the others have only their users' gradients."""
        loss = self.draw_tensor().requires_grad_()
        for variable in self.variables:
            if variable is self.variables[-1] or self.draw_bool(0.4):
                tensor = variable.tensor
                if self.draw_bool(0.8):  # Otherwise the gradient is a broadcast scalar.
                    tensor = (tensor * self.draw_tensor(*tensor.shape)).sin()
                loss = loss + tensor.sum()
        return loss

    def record_gradients(self, label, loss, tensors, create_graph=False):
        gradients = torch.autograd.grad(
            loss,
            [*tensors.values(), loss],
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )[:-1]
        for name, gradient in zip(tensors, gradients, strict=True):
            self.results[f"{label} of {name}"] = gradient.detach().clone()
        return gradients

    def run_backward(self):
        tensors = {f"v{index}": each.tensor for index, each in enumerate(self.variables)}
        tensors |= {f"leaf {index}": leaf for index, leaf in enumerate(self.leaves)}
        self.results |= {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self.results |= {f"buffer {index}": each for index, each in enumerate(self.buffers)}
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        loss = self.draw_loss()
        if self.may_overwrite_saved_tensors and self.draw_bool():
            self.statements.append("update a leaf before backward")
            self.random.choice(self.leaves).detach().mul_(0.5)
            self.has_overwritten_saved_tensor = True
        # With a subset, the engine tells each node to skip some of its gradients.
        subset = {name: tensor for name, tensor in tensors.items() if self.draw_bool(0.3)}
        self.record_gradients("lone gradient", loss, subset)
        is_double = self.draw_bool(0.4)
        gradients = self.record_gradients("gradient", loss, tensors, is_double)
        if is_double:
            loss = loss + sum((gradient * 0.1).sin().sum() for gradient in gradients)
            self.record_gradients("second-order gradient", loss, tensors)
        loss.backward()
        for name, tensor in tensors.items():
            if tensor.is_leaf or any(tensor is each.tensor for each in self.retained):
                gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                self.results[f"{name}.grad"] = gradient


# The statements around the ops. Every dimension keeps at least two elements.


def permute_dims(program, variable):
    rank = variable.tensor.dim()
    program.add_variable(
        variable.tensor.permute(program.random.sample(range(rank), rank)), variable
    )


def slice_dim(program, variable):
    tensor = variable.tensor
    dim = program.random.randrange(tensor.dim())
    parts = [slice(None), slice(1, None), slice(None, -1), slice(None, None, 2)]
    part = program.random.choice(parts) if tensor.size(dim) > 2 else slice(None)
    program.add_variable(tensor[(*[slice(None)] * dim, part)], variable)


def select_index(program, variable):
    tensor = variable.tensor
    view = (
        tensor.select(program.random.randrange(tensor.dim()), 1) if tensor.dim() > 2 else tensor.T
    )
    program.add_variable(view, variable)


def flatten_copy(program, variable):
    base = program.add_variable(variable.tensor.clone(memory_format=torch.contiguous_format))
    program.add_variable(base.tensor.view(len(base.tensor), -1), base)


def scale_in_place(program, variable):
    if program.acquire_for_write(variable):
        variable.tensor.mul_(-0.75)


def add_in_place(program, variable):
    if program.acquire_for_write(variable):
        variable.tensor.add_(program.draw_leaf(*variable.tensor.shape))


def add_user(program, variable):
    program.add_variable(variable.tensor.clone().sin())


def detach_copy(program, variable):
    program.add_variable(variable.tensor.detach().clone())


def retain_gradient(program, variable):
    if variable.tensor.requires_grad:
        variable.tensor.retain_grad()
        program.retained.append(variable)


def register_hook(program, variable):
    """A hook that records the gradients, and scales them."""
    if not variable.tensor.requires_grad:
        return
    # Whether a view's hook runs after a later write differs among PyTorch's own ops.
    variable.storage.is_writable &= not variable.is_view
    total = torch.zeros_like(variable.tensor)
    program.results[f"hook in statement {len(program.statements)}"] = total

    def record_and_scale(gradient):
        if gradient is None:
            return None
        total.add_(gradient.detach())
        return gradient * 1.5

    variable.tensor.register_hook(record_and_scale)


STATEMENTS = [
    permute_dims,
    slice_dim,
    select_index,
    flatten_copy,
    scale_in_place,
    add_in_place,
    add_user,
    detach_copy,
    retain_gradient,
    register_hook,
]

"""The Metal parts of PyTorch and MLX, as their documentation gives them, on those libraries' own
CPU arrays. Both really run the source that they are given.
"""

import types

import numpy as np

from tests.support import msl

_METAL_TYPES = {
    "bool": "bool", "uint8": "uchar", "int8": "char", "uint16": "ushort", "int16": "short",
    "uint32": "uint", "int32": "int", "uint64": "ulong", "int64": "long",
    "float16": "half", "float32": "float",
}  # fmt: skip


def give_torch_mps(torch, monkeypatch):
    """Gives the function that moves a tensor there, and the list of each launch's tensors."""
    launches = []

    class MpsTensor(torch.Tensor):
        is_mps, device = True, torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

        def numpy(self):
            raise TypeError("can't convert mps:0 device type tensor to numpy")

    def on_either_device(make):
        def wrapped(*args, device=None, **options):
            tensor = make(*args, **options)
            return tensor.as_subclass(MpsTensor) if str(device) == "mps" else tensor

        return wrapped

    def compile_shader(source):
        library = msl.library(source)

        def kernel(entry):
            def call(*args, threads, group_size):
                assert len(threads) == len(group_size) <= 3
                inline = {n: np.array(a, np.int64) for n, a in enumerate(args) if type(a) is list}
                assert all(each.nbytes <= 4096 for each in inline.values())
                tensors = [each for number, each in enumerate(args) if number not in inline]
                assert all(each.is_mps for each in tensors)
                launches.append(tensors)
                addresses = [
                    inline[n].ctypes.data if n in inline else each.data_ptr()
                    for n, each in enumerate(args)
                ]
                library.dispatch(entry, addresses, threads, group_size)

            return call

        return types.SimpleNamespace(**{entry: kernel(entry) for entry in library.kernels})

    for name in ("empty", "tensor"):
        monkeypatch.setattr(torch, name, on_either_device(getattr(torch, name)))
    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    return lambda array: torch.tensor(array, device="mps"), launches


def give_mlx_metal(mx, monkeypatch):
    """Gives the list of each launch's inputs."""
    launches = []

    def metal_kernel(name, input_names, output_names, source, header=""):
        def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup, stream=None):
            launches.append(inputs)
            arrays = [_off_alignment(np.asarray(each)) for each in inputs]
            results = [
                np.full(np.prod(shape) * dtype.size, 0xFF, "u1").view(_name(dtype)).reshape(shape)
                for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
            ]
            spaces = ["const constant" if each.size < 8 else "const device" for each in arrays]
            described = zip(
                spaces + ["device"] * len(results),
                arrays + results,
                input_names + output_names,
                strict=True,
            )
            arguments = [
                f"{space} {_METAL_TYPES[array.dtype.name]}* {called} [[buffer({number})]]"
                for number, (space, array, called) in enumerate(described)
            ]
            arguments += [f"{t} {n} [[{n}]]" for n, t in msl.built_ins_in(source).items()]
            listed = ",\n".join(arguments)
            library = msl.library(f"{header}kernel void {name}(\n{listed}) {{\n{source}\n}}\n")
            library.dispatch(
                name, [each.ctypes.data for each in arrays + results], grid, threadgroup
            )
            return [mx.array(each) for each in results]

        return call

    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    return launches


def _name(dtype):
    return str(dtype).rpartition(".")[2]


def _off_alignment(array):
    """In C order, and one element into its buffer, as a slice may be."""
    moved = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = array
    return moved

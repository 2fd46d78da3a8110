"""Random experts in each layout, and their gradients by the op and by one plain product per expert."""

import torch

from fleetlm.hub_kernels.activation.reference import activate_reference
from fleetlm.hub_kernels.dequantize import dequantize
from fleetlm.hub_kernels.experts.op import routed_experts
from fleetlm.hub_kernels.operands import Activation, ExpertAdapters, ExpertWeights, LowRank, Weight

CLAMPED = Activation("clamped_swiglu", 1.5, 1.702)


class ExpertCase:
    """`layout` is dense, transposed (gpt-oss unpacked), mxfp4 or fp8. `leaves` names all that has a gradient."""

    def __init__(self, device, dtype, layout, sizes, trainable=False, rank=0, activation=None):
        tokens, count, top_k, width, inner = sizes
        torch.manual_seed(0)
        self.device, self.dtype, self.layout, self.trainable, self.leaves = device, dtype, layout, trainable, {}
        self.x = self.random("x", (tokens, width), 1)
        self.weights = self.random("routing weights", (tokens, top_k), 1, torch.float32)
        scores = torch.rand(tokens, count, device=device)
        scores[:, 0] += 0.3  # Expert 0 needs several tiles, and expert 1 none.
        scores[:, 1] = -1
        self.ids = scores.topk(top_k).indices
        self.upstream = torch.randn(tokens, width, device=device).to(dtype)
        shapes = {"gate_up": (count, 2 * inner, width), "down": (count, width, inner)}
        is_gpt_oss = layout in ("transposed", "mxfp4")
        matrices = [self.matrix(name, *shape, has_bias=is_gpt_oss) for name, shape in shapes.items()]
        adapters = (
            (ExpertAdapters(*(self.factors(name, *shape, rank) for name, shape in shapes.items())),) if rank else ()
        )
        activation = activation or (CLAMPED if is_gpt_oss else Activation())
        self.experts = ExpertWeights(*matrices, activation, is_gpt_oss, adapters)

    def random(self, name, shape, deviation, dtype=None, has_gradient=True):
        values = torch.empty(shape, device=self.device, dtype=dtype or self.dtype).normal_(std=deviation)
        if has_gradient:
            self.leaves[name] = values.requires_grad_()
        return values

    def matrix(self, name, count, rows, columns, has_bias):
        bias = self.random(f"{name} bias", (count, rows), 0.3, has_gradient=self.trainable) if has_bias else None
        options = {"device": self.device, "dtype": torch.uint8}
        if self.layout == "mxfp4":
            exponent = 125 - columns.bit_length() // 2
            scales = torch.randint(exponent, exponent + 2, (count, rows, columns // 32), **options)
            return Weight(torch.randint(256, (count, rows, columns // 2), **options), bias, scales)
        if self.layout == "fp8":
            block = 128 if columns > 256 else 32
            values = torch.randn(count, rows, columns, device=self.device).to(torch.float8_e4m3fn).view(torch.uint8)
            scales = 0.5 + torch.rand(count, -(-rows // block), -(-columns // block), device=self.device)
            return Weight(values, bias, scales * columns**-0.5, (block, block))
        shape = (count, columns, rows) if self.layout == "transposed" else (count, rows, columns)
        values = self.random(name, shape, columns**-0.5, has_gradient=self.trainable)
        return Weight(values.mT if self.layout == "transposed" else values, bias)

    def factors(self, name, count, rows, columns, rank):
        a = self.random(f"{name} A", (count, rank, columns), columns**-0.5, torch.float32)
        return LowRank(a, self.random(f"{name} B", (count, rows, rank), rank**-0.5, torch.float32), 0.5)

    def results(self, out):
        gradients = torch.autograd.grad(out, list(self.leaves.values()), self.upstream.to(out.dtype))
        return {"out": out.detach(), **dict(zip(self.leaves, gradients, strict=True))}

    def by_op(self):
        return self.results(routed_experts(self.x, self.ids, self.weights, self.experts))

    def plain_product(self, name):
        """(rows, expert) to that expert's product in float32, with its adapter merged."""
        weight = getattr(self.experts, name)
        data, biases = weight.data.unbind(), None if weight.bias is None else weight.bias.unbind()
        updates = [getattr(pair, name) for pair in self.experts.adapters]
        updates = [(a.unbind(), b.unbind(), scale) for a, b, scale in updates]

        def product(rows, expert):
            scales = None if weight.scales is None else weight.scales[expert]
            matrix = dequantize(Weight(data[expert], None, scales, weight.block), torch.float32).float()
            matrix = matrix + sum(scale * b[expert] @ a[expert] for a, b, scale in updates)
            return rows @ matrix.T + (0 if biases is None else biases[expert].float())

        return product

    def by_definition(self):
        gate_up, down, x = self.plain_product("gate_up"), self.plain_product("down"), self.x.float()
        places, parts = [], []
        for expert in self.ids.unique().tolist():
            tokens, slots = (self.ids == expert).nonzero().T
            both = gate_up(x[tokens], expert)
            gate, up = (both[:, 0::2], both[:, 1::2]) if self.experts.interleaved else both.chunk(2, -1)
            inner = activate_reference(gate, up, self.experts.activation)
            places.append(tokens)
            parts.append(self.weights[tokens, slots, None] * down(inner, expert))
        return self.results(torch.zeros_like(x).index_add(0, torch.cat(places), torch.cat(parts)))


def assert_relatively_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        error = (actual[name].float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-3)
        assert error < tolerance, f"{name} is off by {error:.2g}"

"""Records multiplications by packed matrices, with the rounding that their inputs need."""

from camshaft.workers.backends.cpu.codegen.host import TILE_ROWS
from camshaft.workers.backends.cpu.kernels import experts as expert_kernels
from camshaft.workers.backends.cpu.kernels import operation
from camshaft.workers.backends.cpu.packing import PackedMatrix, Panels
from camshaft.workers.backends.cpu.quantized.kernels import kernels_for
from camshaft.workers.backends.cpu.quantized.tile import tile_rows
from camshaft.workers.backends.cpu.table import Buffer, Table, address
from camshaft.workers.backends.interface import Activation, Experts


def multiply(
    table: Table, kind: int, x: Buffer, matrix: PackedMatrix, target: Buffer, **fields: float
) -> Buffer:
    first_output = 0
    for part in matrix.parts:  # each overwrites the padding that the last one wrote
        source = _round(table, x, part)
        if source.copies < target.copies:  # rounded first, so that each row is rounded only once
            copies = table.like(target, source.width)
            source = table.record(operation.SCATTER, source, copies, **fields)
        table.record(kind, source, target, **fields, **matrix_fields(part))
        table.operations[-1]["target"] += 4 * first_output
        first_output += part.outputs
    return target


def multiply_gated(
    table: Table, x: Buffer, matrix: PackedMatrix, activation: Activation, **fields: float
) -> Buffer:
    how = activation_fields(activation)
    result = table.buffer(matrix.outputs, x.only_output_rows, int(fields.get("chosen", 1)))
    if len(matrix.parts) == 1:
        return multiply(table, operation.GATED_LINEAR, x, matrix, result, **how, **fields)
    both = multiply(table, operation.LINEAR, x, matrix, result, **fields)
    return table.record(operation.GATE, both, table.like(both, both.width // 2), **how)


def mix_experts(table: Table, x: Buffer, router_logits: Buffer, experts: Experts) -> Buffer:
    routes = table.like(x, expert_kernels.ROUTE_WORDS * experts.chosen)
    groups = table.buffer(expert_kernels.GROUP_WORDS * experts.count, max_rows=1)
    fields = {
        "experts": experts.count,
        "chosen": experts.chosen,
        "routes": address(routes.memory),
        "routes_stride": routes.memory.shape[1],
        "expert_groups": address(groups.memory),
    }
    weighting = {"normalizes": experts.normalizes, "weights": address(experts.scales)}
    table.record(operation.ROUTE, router_logits, routes, **fields, **weighting)
    table.record(operation.GROUP_BY_EXPERT, routes, routes, **fields)
    inner = multiply_gated(table, x, experts.gate_and_up, experts.activation, **fields)
    results = table.like(inner, x.width)
    multiply(table, operation.LINEAR, inner, experts.down, results, **fields)
    return table.record(operation.COMBINE, results, table.like(x, x.width), **fields)


def _round(table: Table, x: Buffer, part: Panels) -> Buffer:
    """The activations in the form that these weights multiply."""
    if part.layout:
        words = part.blocks * part.layout.activation_words
    elif part.weight_format == operation.INT16_PAIRS:
        words = (x.width + 1) // 2 + 1
    elif part.weight_format == operation.BFLOAT16_PAIRS:
        words = (x.width + 1) // 2
    else:
        return x
    form = part.weight_format, part.layout, part.blocks, part.first_input
    if form not in x.rounded:
        x.rounded[form] = table.record(
            operation.ROUND, x, table.like(x, words), **matrix_fields(part)
        )
    return x.rounded[form]


def activation_fields(activation: Activation) -> dict[str, float]:
    slope, cubic, is_exact_gelu = activation
    return {"scale": slope, "cubic": cubic, "is_exact_gelu": is_exact_gelu}


def matrix_fields(part: Panels) -> dict[str, int]:
    fields = {
        "weights": part.planes.ctypes.data,
        "weight_format": part.weight_format,
        "panels": part.planes.shape[1],
        "plane_stride": part.planes.strides[0] // 4,
        "weight_scales": address(part.scales),
        "bias": address(part.bias),
        "tile_rows": TILE_ROWS,
    }
    if layout := part.layout:
        fields |= kernels_for(layout)._asdict() | {
            "tile_rows": tile_rows(layout),
            "blocks": part.blocks,
            "first_input": part.first_input,
            "strip_bytes": layout.strip_bytes(part.blocks),
            "numbers_offset": layout.numbers_offset(part.blocks),
            "unpacked_strip_bytes": layout.unpacked().strip_bytes(part.blocks),
        }
    return fields

"""Counts the bytes that the kernels of an optimized HLO module read and write."""

import math
import re

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*|$)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")
_WORKSPACE = re.compile(r"[su]8\[\d+\]\S*\)$")
_KERNELS = ("fusion", "custom-call", "copy")


def count_traffic(hlo_text):
    """Returns the total bytes that the module's kernels read and write.

    A kernel counts all of its operands and results once for each time that it runs, so caches are
    ignored. A fusion that slices an operand counts the slice.
    """
    computations = _parse_computations(hlo_text)

    def count_computation_bytes(name):
        instructions = computations[name]
        byte_count = 0
        for shape, opcode, operands, attributes in instructions.values():
            if opcode == "while":
                annotation = re.search(r'known_trip_count":{"n":"(\d+)', attributes)
                # Loops in random sampling have no known trip count.
                trip_count = int(annotation[1]) if annotation else 1
                body = re.search(r"body=(%[\w.-]+)", attributes)[1]
                byte_count += trip_count * count_computation_bytes(body)
            elif opcode == "call":
                byte_count += count_computation_bytes(
                    re.search(r"to_apply=(%[\w.-]+)", attributes)[1]
                )
            elif opcode in _KERNELS:
                if called := re.search(r"calls=(%[\w.-]+)", attributes):
                    byte_count += _count_fusion_bytes(computations[called[1]], shape)
                else:
                    shapes = [instructions[operand][0] for operand in operands]
                    shapes.append(_WORKSPACE.sub("", shape))
                    byte_count += sum(map(_count_bytes, shapes))
        return byte_count

    return count_computation_bytes("ENTRY")


def _parse_computations(hlo_text):
    """Returns each computation's instructions by name, as (shape, opcode, operands, attributes)."""
    computations = {}
    for line in hlo_text.splitlines():
        if line.startswith(("%", "ENTRY")):
            instructions = computations[line.split()[0]] = {}
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            instructions[name] = shape, opcode, re.findall(r"%[\w.-]+", operands), attributes
    return computations


def _count_fusion_bytes(instructions, result_shape):
    byte_count = _count_bytes(result_shape)
    for name, (shape, opcode, _, _) in instructions.items():
        if opcode == "parameter":
            byte_count += min(_count_bytes(shape), _count_bytes_read(instructions, name))
    for shape, opcode, operands, _ in instructions.values():
        if opcode == "dynamic-update-slice":  # It writes only the update, in place.
            byte_count -= _count_bytes(shape) - _count_bytes(instructions[operands[1]][0])
    return byte_count


def _count_bytes_read(instructions, name):
    byte_count = 0
    for user, (shape, opcode, operands, _) in instructions.items():
        if name not in operands or (opcode == "dynamic-update-slice" and operands[0] == name):
            continue
        if opcode == "bitcast":
            byte_count += _count_bytes_read(instructions, user) or _count_bytes(shape)
        else:
            is_slice = opcode in ("slice", "dynamic-slice")
            byte_count += _count_bytes(shape if is_slice else instructions[name][0])
    return byte_count


def _count_bytes(shape):
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dimensions.split(","))))
        for _, bits, dimensions in _ARRAY.findall(shape)
    )

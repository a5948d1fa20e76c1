"""Reading NVIDIA machine code, as `nvdisasm -c` prints it."""

import re


def _lines(sass):
    return [re.sub(r"^@!?U?P\d\s+", "", re.sub(r"/\*.*?\*/", "", line).strip()) for line in sass.splitlines()]


def _loops(lines):
    """(first line, line of the backward branch) of each loop."""
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L_x")}
    for end, line in enumerate(lines):
        branch = re.search(r"BRA.*`\((\.L_x_\d+)\)", line)
        if branch and labels.get(branch[1], len(lines)) <= end:
            yield labels[branch[1]], end


def opcodes(sass):
    return [line.split(" ")[0].rstrip(";") for line in _lines(sass) if line.endswith(";")]


def main_loops(sass):
    """The opcodes of the shortest loop around each tensor-core instruction."""
    lines = _lines(sass)
    code_end = max(i for i, line in enumerate(lines) if line.startswith("EXIT"))
    # Past the last EXIT lie the slow paths of barrier waits, whose jumps back are not loops.
    loops = sorted(((a, b) for a, b in _loops(lines) if b < code_end), key=lambda loop: loop[1] - loop[0])
    products = [i for i, line in enumerate(lines) if "MMA" in line.split(" ")[0]]
    found = {next(((a, b) for a, b in loops if a < i < b), None) for i in products} - {None}
    return [opcodes("\n".join(lines[a : b + 1])) for a, b in sorted(found)]


def spills(ops):
    return [op for op in ops if op.startswith(("LDL", "STL"))]


def hazards(sass):
    """Instructions that overwrite a register which an unfinished wgmma still reads.

    Each loop is walked twice in program order, so a hazard that crosses a branch can be missed.
    """
    lines, found = _lines(sass), {}
    for start, end in _loops(lines):
        in_flight = [set()]  # operand registers, by commit group
        for i in [*range(start, end)] * 2 + [*range(end, min(len(lines), end + 40))]:
            text = lines[i]
            op = text.split(" ")[0]
            if "GMMA" in op:
                if operand := re.match(r"\S+ R\d+, R(\d+)", text):
                    in_flight[-1] |= set(range(int(operand[1]), int(operand[1]) + 4))
                if "gsb0" in text:
                    in_flight.append(set())
            elif op.startswith("WARPGROUP.DEPBAR"):
                in_flight = in_flight[-1 - int(re.search(r"0x(\w+)", text)[1], 16) :]
            elif target := re.match(r"\S+ (?:P\w, )?R(\d+)[,.]", text):
                width = 4 if ".128" in op else 2 if ".64" in op or "WIDE" in op or op == "CS2R" else 1
                if set(range(int(target[1]), int(target[1]) + width)) & set().union(*in_flight):
                    found[i] = text
    return list(found.values())

"""Parses the one kernel of a PTX module, as Triton writes it."""

import re
from collections import ChainMap
from dataclasses import dataclass

from support.simulator.errors import UnsupportedError
from support.simulator.instructions import Operation, find_operation
from support.simulator.memory import SHARED_START
from support.simulator.numbers import STORAGE
from support.simulator.operands import SINK, SPECIAL, Address, Immediate, Register

_PREFIX = re.compile(r"\s*(\{|\}|[\w$]+:(?!:))")  # a brace or a label; `shared::cta` is neither
_INSTRUCTION = re.compile(r"(?:@(?P<negated>!?)(?P<guard>%?\w+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    operation: Operation
    operands: tuple
    guard: Register | None
    negated: bool  # it runs where the guard is false
    labelled: bool  # threads that took different paths may meet here


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: list[Register]
    threads: int
    instructions: list[Instruction]


@dataclass(frozen=True)
class _Statement:
    text: str
    names: ChainMap  # the registers and labels of its block, and of the blocks around that
    labelled: bool


def parse(ptx):
    ptx = re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", ptx, flags=re.M)
    entry = ptx[ptx.index(".entry") :].split(".section")[0]
    header, body = entry.split("{", 1)
    name = re.match(r"\.entry (\w+)", header)[1]
    parameters = [Register(label, STORAGE[type]) for type, label in re.findall(r"\.param \.(\w+)[^,)]* (\w+)", header)]
    names = SPECIAL | {"_": SINK, "global_smem": Immediate(SHARED_START)}
    names |= {parameter.name: parameter for parameter in parameters}
    statements = _split(body, ChainMap(names))

    opcodes = {_INSTRUCTION.match(statement.text)["opcode"] for statement in statements}
    if unknown := sorted(opcode for opcode in opcodes if find_operation(opcode) is None):
        raise UnsupportedError(f"{name} uses {', '.join(unknown)}. Add each to support/simulator/instructions.")
    threads = int(re.search(r"\.reqntid (\d+)", header)[1])
    return Kernel(name, parameters, threads, [_instruction(statement) for statement in statements])


def _split(body, names):
    """The instructions, as text. Declarations and labels go into `names`."""
    statements = []
    for text in body.split(";"):
        label = None
        while prefix := _PREFIX.match(text):
            text = text[prefix.end() :]
            if prefix[1] == "{":
                names = names.new_child()
            elif prefix[1] == "}":
                names = names.parents
            else:
                label = prefix[1].removesuffix(":")
                names[label] = Immediate(len(statements))
        text = " ".join(text.split())
        if text.startswith(".reg"):
            names.update(_declared(text))
        elif text.startswith(".branchtargets"):
            names[label] = "{" + text.removeprefix(".branchtargets") + "}"
        elif text.startswith("."):
            raise UnsupportedError(f"Unknown directive: {text}")
        elif text:
            statements.append(_Statement(text, names, label is not None))
    return statements


def _declared(text):
    """The registers of `.reg .b32 a, b` or of `.reg .b32 %r<9>`, by name."""
    type, listed = re.fullmatch(r"\.reg ?\.(\w+) (.*)", text).groups()
    if numbered := re.fullmatch(r"(\S+)<(\d+)>", listed):
        labels = [f"{numbered[1]}{number}" for number in range(int(numbered[2]))]
    else:
        labels = listed.replace(",", " ").split()
    return {label: Register(label, STORAGE[type]) for label in labels}


def _instruction(statement):
    parts = _INSTRUCTION.match(statement.text)
    return Instruction(
        text=statement.text,
        operation=find_operation(parts["opcode"]),
        operands=tuple(_operand(text, statement.names) for text in _OPERAND.findall(parts["operands"])),
        guard=statement.names[parts["guard"]] if parts["guard"] else None,
        negated=bool(parts["negated"]),
        labelled=statement.labelled,
    )


def _operand(text, names):
    text = text.strip()
    if text.startswith("{") or "|" in text:
        return tuple(_operand(part, names) for part in re.split(r"[,|]", text.strip("{}")))
    if text.startswith("["):
        base, _, offset = text.strip("[]").partition("+")
        return Address(_operand(base, names), int(offset or "0", 0))
    if text.startswith(("0f", "0F")):
        return Immediate(int(text[2:], 16))
    if re.fullmatch(r"-?(0x[\da-fA-F]+|\d+)U?", text):
        return Immediate(int(text.removesuffix("U"), 0))
    if text not in names:
        raise UnsupportedError(f"Unknown operand: {text}")
    found = names[text]
    return _operand(found, names) if isinstance(found, str) else found  # a table of labels is kept as text

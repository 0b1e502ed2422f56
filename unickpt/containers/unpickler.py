"""Reads a pickle into inert data. Nothing that it names is imported or called.

The standard unpickler cannot serve: it allocates what a file claims, and offers no way to bound its work.
"""

import pickle
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from unickpt.containers import trust
from unickpt.core import limits
from unickpt.core.objects import Global, Inert, LargeBytes, Size, StoredTensor, branches
from unickpt.errors import UnsafeCheckpointError

Call = Callable[[Any, tuple[Any, ...]], Any]
Leave = Callable[[BinaryIO, int], LargeBytes]

LARGE_BYTES = 16 << 20
_KEY_WEIGHT = 10_000  # hashing a nested tuple visits every element, shared or not
_KEY_BITS = 4096
_EQUAL_HASHES = 64  # a dict takes quadratic time over keys that were chosen to collide
_ELEMENT_COST = 16
_FREE_COST = 16 << 20
_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
_TEXT = frozenset({str})
_SETS = (Global("builtins", "set"), Global("builtins", "frozenset"))
_ORDERED_DICT = Global("collections", "OrderedDict")
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON2_BUILTINS = {"xrange": "range", "unicode": "str", "long": "int"}

_U8, _U16, _U32, _U64 = (struct.Struct(f"<{code}") for code in "BHIQ")
_NUMBERS = {b"M": _U16, b"J": struct.Struct("<i"), b"G": struct.Struct(">d")}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_CONTAINERS: dict[bytes, Callable[[], Any]] = {b"}": dict, b"]": list, b"\x8f": set}
_SHORT = 1024  # bytes, which may be asked for unchecked
BATCH = 1000  # the standard pickler appends this many at once
_NUMBERS_TO_APPEND = re.compile(rb"\((?:J.{4}|M..|K.|G.{8}|\x8a\x05.{5}|[N\x88\x89])+e", re.DOTALL)
_SMALL_TUPLES = {b"\x86": 2, b"\x87": 3}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


_SIZED: dict[bytes, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    b"X": (_U32, _text),
    b"\x8c": (_U8, _text),
    b"\x8d": (_U64, _text),
    b"U": (_U8, _text),
    b"T": (_U32, _text),
    b"C": (_U8, bytes),
    b"B": (_U32, bytes),
    b"\x8e": (_U64, bytes),
    b"\x96": (_U64, bytearray),
    b"\x8a": (_U8, _integer),
    b"\x8b": (_U32, _integer),
}


def _is_array_data(stack: list[Any], marks: list[int]) -> bool:
    """Whether the text that comes next is the last of the five items of a numpy array's state."""
    if marks[-1:] == [len(stack)]:  # unickpt's pickler marks the start of a call's arguments
        marks = marks[:-1]
    if not marks or not 0 < marks[-1] == len(stack) - 5 or stack[-1] != Global("_codecs", "encode"):
        return False
    array = stack[marks[-1] - 1]
    return isinstance(array, Inert) and array.kind.endswith("core.multiarray._reconstruct")


def _arguments(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple):
        raise ValueError("a call's arguments are no tuple")
    return args


def _batch_of_numbers(file: BinaryIO) -> list[Any]:
    """The next appends to a long list, if they are of numbers alone. The standard unpickler is safe with those."""
    start = file.tell()
    match = _NUMBERS_TO_APPEND.match(file.read(BATCH * 12))
    file.seek(start + (match.end() if match else 0))
    numbers: list[Any] = pickle.loads(pickle.EMPTY_LIST + match[0] + pickle.STOP) if match else []
    return numbers


def make_hashable(key: Any) -> Any:
    """Return `key`, once it is clear that hashing it is cheap."""
    if type(key) is int and key.bit_length() > _KEY_BITS:
        raise ValueError("a key is too large")
    if isinstance(key, (tuple, frozenset)):
        pending, weight = [key], 0
        while pending:
            parts = pending.pop()
            weight += 1 + len(parts) + (0 if parts is key else 50)
            weight += sum(part.bit_length() // 64 for part in parts if type(part) is int)
            if weight > _KEY_WEIGHT:
                raise ValueError("a key is too large")
            pending.extend(part for part in parts if isinstance(part, (tuple, frozenset)))
    return key


def check_nesting(path: str, root: Any) -> None:
    """Raises if the data is too deep. A shared value counts at the deepest place where it is used."""
    heights: dict[int, int] = {}
    stack, tallest = [(0, iter((root,)))], [0]
    while stack:
        for value in stack[-1][1]:
            if (kind := type(value)) in _ATOMS:
                continue
            is_leaf = kind is StoredTensor or kind is Global or (kind is Size and _ATOMS.issuperset(map(type, value)))
            height = 1 if is_leaf else heights.get(id(value))
            if len(stack) + (height or 1) - 1 > limits.NESTING:
                limits.check(path, "the nesting of its pickle", limits.NESTING + 1, limits.NESTING)
            if height is None:
                heights[id(value)] = 0  # while it is open, so that a cycle adds nothing
                stack.append((id(value), branches(value)))
                tallest.append(0)
                break
            if height > tallest[-1]:
                tallest[-1] = height
        else:
            height = heights[stack.pop()[0]] = tallest.pop() + 1
            if tallest and height > tallest[-1]:
                tallest[-1] = height


class Unpickler:
    """A bounded unpickler.

    `call` turns a call into plain data or an `Inert`; `persistent` resolves torch's references to storages.
    If `is_lenient`, dangerous names and deep nesting pass, and only set `has_objections`.
    `leave` skips so many bytes of a large numpy array, and gives what stands for them.
    """

    def __init__(
        self,
        path: str,
        call: Call,
        persistent: Callable[[Any], Any],
        is_lenient: bool = False,
        leave: Leave | None = None,
    ) -> None:
        self._leave = leave
        self.has_objections = False
        self._is_lenient = is_lenient
        self._path = path
        self._call = call
        self._persistent = persistent
        self._containers = 0
        self._copied = 0
        self._keys_by_hash: dict[int, tuple[Any, ...]] = {}

    def load(self, file: BinaryIO, size: int) -> Any:
        """Read one pickle of at most `size` bytes. Raises ValueError and its like on a malformed one."""
        size = min(size, limits.PICKLE_BYTES)
        self._most_copied = 4 * size + _FREE_COST
        self._most_operations = max(limits.PICKLE_OPERATIONS, size * 2 // 3)
        self._most_containers = max(limits.PICKLE_CONTAINERS, size // 6)
        try:
            root = self._run(file, file.tell() + size)
        except struct.error:
            raise ValueError("the pickle ends early") from None
        self._object_to(check_nesting, root)
        return root

    def _object_to(self, check: Callable[[str, Any], None], value: Any) -> None:
        try:
            check(self._path, value)
        except UnsafeCheckpointError:
            if not self._is_lenient:
                raise
            self.has_objections = True

    def _run(self, file: BinaryIO, end: int) -> Any:
        """The operations come in the order of how often a state dict has them."""
        read, to_int = file.read, int.from_bytes
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        push = stack.append
        for _ in range(self._most_operations):
            code = read(1)
            if code == b"r":
                memo[to_int(read(4), "little")] = stack[-1]
            elif code == b"h":
                push(memo[read(1)[0]])
            elif code == b"K":
                push(read(1)[0])
            elif code == b"q":
                memo[read(1)[0]] = stack[-1]
            elif code == b"\x85":
                self._push(stack, (stack.pop(),))
            elif code == b"(":
                marks.append(len(stack))
            elif code == b"R":
                args, maker = stack.pop(), stack.pop()
                self._push(stack, self._build(maker, _arguments(args)))
            elif code in _SIZED:
                layout, decode = _SIZED[code]
                length = layout.unpack(read(layout.size))[0]
                if length > _SHORT and length > end - file.tell():
                    raise ValueError("a value claims more bytes than the pickle has")
                if length > LARGE_BYTES and code == b"X" and self._leave and _is_array_data(stack, marks):
                    push(self._leave(file, length))
                else:
                    push(decode(read(length)))
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == b"j":
                push(memo[_U32.unpack(read(4))[0]])
            elif code in _NUMBERS:
                push(_NUMBERS[code].unpack(read(_NUMBERS[code].size))[0])
            elif code in b"teu1\x90\x91" and code:
                start = marks.pop()
                values = stack[start:]
                del stack[start:]
                self._use_marked(code, stack, values)
                while code == b"e" and len(values) >= BATCH and (values := _batch_of_numbers(file)):
                    self._use_marked(code, stack, values)
            elif code == b"\x94":
                memo[len(memo)] = stack[-1]
            elif code == b".":
                return stack.pop()
            else:
                self._step(code, stack, file)
        limits.check(self._path, "the length of its pickle", self._most_operations + 1, self._most_operations)

    def _push(self, stack: list[Any], container: Any) -> None:
        self._containers += 1
        if self._containers > self._most_containers:
            limits.check(self._path, "the number of its objects", self._containers, self._most_containers)
        stack.append(container)

    def _charge(self, values: Iterable[Any]) -> None:
        """A few bytes can ask for another copy of a large value, again and again."""
        for value in values:
            if isinstance(value, (list, tuple, dict, set, frozenset)):
                self._copied += _ELEMENT_COST * len(value)
            elif isinstance(value, (str, bytes, bytearray)):
                self._copied += len(value)
        limits.check(self._path, "the size that its pickle expands to", self._copied, self._most_copied)

    def _keys(self, keys: Iterable[Any]) -> Iterator[Any]:
        for key in keys:
            if type(key) is not str and not (type(key) is int and key.bit_length() < 61):
                alike = self._keys_by_hash.get(code := hash(make_hashable(key)), ())
                if key not in alike:
                    limits.check(self._path, "the number of its keys with one hash", len(alike), _EQUAL_HASHES)
                    self._keys_by_hash[code] = (*alike, key)
            yield key

    def _build(self, maker: Any, args: tuple[Any, ...]) -> Any:
        name = maker.name if len(args) == 1 and type(maker) is Global else ""
        if name in ("set", "frozenset") and maker in _SETS:
            args = (list(self._keys(args[0])),)
        elif name == "OrderedDict" and maker == _ORDERED_DICT:
            args = (list(zip(self._keys(key for key, _ in args[0]), (value for _, value in args[0]), strict=True)),)
        built = self._call(maker, args)
        if args and type(built) not in (Inert, StoredTensor, Size):  # the last two are small, whatever their arguments
            self._charge(args)
        return built

    def _use_marked(self, code: bytes, stack: list[Any], values: list[Any]) -> None:
        if code == b"t":
            self._push(stack, tuple(values))
        elif code == b"e":
            target = stack[-1]
            list.extend(target.items if isinstance(target, Inert) else target, values)
        elif code == b"u":
            target = stack[-1].entries if isinstance(stack[-1], Inert) else stack[-1]
            if not isinstance(target, dict):
                raise ValueError("entries are added to what is not a dict")
            keys = values[::2]
            target.update(
                zip(keys if _TEXT.issuperset(map(type, keys)) else self._keys(keys), values[1::2], strict=True)
            )
        elif code == b"\x90":
            set.update(stack[-1], self._keys(values))
        elif code == b"\x91":
            self._push(stack, frozenset(self._keys(values)))

    def _step(self, code: bytes, stack: list[Any], file: BinaryIO) -> None:
        if code in _SMALL_TUPLES:
            self._push(stack, tuple(reversed([stack.pop() for _ in range(_SMALL_TUPLES[code])])))
        elif code in _CONTAINERS:
            self._push(stack, _CONTAINERS[code]())
        elif code in (b"\x81", b"\x92", b"b"):
            self._step_on_object(code, stack)
        elif code == b"Q":
            self._push(stack, self._persistent(stack.pop()))
        elif code == b"a":
            self._use_marked(b"e", stack, [stack.pop()])
        elif code == b"s":
            self._use_marked(b"u", stack, [stack.pop(), stack.pop()][::-1])
        elif code == b"c":
            module, name = (_text(file.readline(4096)).removesuffix("\n") for _ in range(2))
            self._push(stack, self._global(module, name))
        elif code == b"\x93":
            name, module = stack.pop(), stack.pop()
            self._push(stack, self._global(module, name))
        elif code == b"0":
            stack.pop()
        elif code == b"2":
            stack.append(stack[-1])
        elif code in (b"\x80", b"\x95"):
            file.read(1 if code == b"\x80" else 8)  # the protocol, or a frame's length
        else:
            raise ValueError(f"unknown pickle operation {code!r}" if code else "the pickle ends early")

    def _step_on_object(self, code: bytes, stack: list[Any]) -> None:
        if code == b"\x81":
            args, maker = stack.pop(), stack.pop()
            self._push(stack, Inert(maker, _arguments(args), new=True))
        elif code == b"\x92":
            keywords, args, maker = stack.pop(), stack.pop(), stack.pop()
            self._push(stack, Inert(Global("copyreg", "__newobj_ex__"), (maker, args, keywords)))
        else:
            state = stack.pop()
            if isinstance(stack[-1], Inert):
                stack[-1].state = state
            elif isinstance(stack[-1], OrderedDict) and not any(hasattr(OrderedDict, key) for key in state):
                self._charge([state])
                vars(stack[-1]).update(state)  # such as a state dict's _metadata; it must not shadow methods
            else:
                raise ValueError("state is given to what is not an object")

    def _global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)) or "\n" in module + name:
            raise ValueError("a class has no proper name")
        limits.check(self._path, "the length of a name", len(module) + len(name), limits.NAME_LENGTH)
        if module == "__builtin__":
            name = _PYTHON2_BUILTINS.get(name, name)
        found = Global(_PYTHON2_MODULES.get(module, module), name)
        self._object_to(trust.refuse_dangerous, found)
        return found

"""Faster forms of three parts of TVMScript's parser, which together are most of a trace."""

import inspect
import sys
from functools import cache
from typing import Any

from tvm.script.parser.core import doc
from tvm.script.parser.core.diagnostics import Source
from tvm.script.parser.core.parser import ScriptMacro
from tvm.tirx.script.builder import ir


def _find_parser(_: object) -> object:
    """TVM's own reads the source of the whole stack, at every inline call."""
    frame: Any = sys._getframe()
    while ScriptMacro.parser_object_name not in frame.f_globals:
        frame = frame.f_back
    return frame.f_globals[ScriptMacro.parser_object_name]


def _record_resource(value: object, skip_frames: int = 2) -> None:
    """TVM's own also reads the stack at every allocation, to note a line for error messages."""
    if (scope := ir._current_meta_construction_scope()) is not None:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_filename == ir.__file__:
            frame = frame.f_back
        code = frame.f_code
        scope.record(value, inspect.Traceback(code.co_filename, frame.f_lineno, "", None, None))


_parse_once = cache(doc.parse)


def _syntax_tree(source: Source) -> object:
    """TVM parses an inline function again at every call. It alters only nested definitions."""
    return (_parse_once if source.source.count("def ") == 1 else doc.parse)(source.source)


def speed_up() -> None:
    ScriptMacro._find_parser_def = _find_parser
    ir._record_meta_resource = _record_resource
    Source.as_ast = _syntax_tree

"""Removes two costs of Triton's interpreter that make up most of its time and change no result."""

import dataclasses

import pytest


def speed_up(monkeypatch: pytest.MonkeyPatch) -> None:
    from triton.runtime import interpreter

    # It patches the language anew for every call of a device function; once per module and launch is enough.
    patched_modules = set()
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    def launch_afresh(self, *args, **kwargs):
        patched_modules.clear()
        return launch(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It repeats every integer operation in 64 bits, for an assertion that is off outside debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

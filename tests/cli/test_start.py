"""When precfix starts, telemetry is turned off and Ctrl-C exits without a traceback."""

import os
import subprocess
import sys

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"
# Runs `action` in place of the import of `module`, so the real ONNX Runtime never loads here.
AT_IMPORT = """
import os, signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            {action}
sys.meta_path.insert(0, Finder())
"""
SHOW = AT_IMPORT.format(
    module="onnxruntime", action=f"print(os.environ.get({VARIABLE!r}), flush=True); os._exit(0)"
)
MAIN = "from precfix.cli import main; main()"


def python(code, *arguments, **variables):
    others = {name: value for name, value in os.environ.items() if name != VARIABLE}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=others | variables, capture_output=True, text=True)


@pytest.mark.parametrize("start", [MAIN, "from precfix import repair", "import precfix.api"])
def test_telemetry_is_off_before_onnx_runtime_loads(start):
    assert python(SHOW + start, "repair", "model.onnx").stdout == "1\n"


def test_a_users_choice_of_telemetry_is_kept():
    assert python(SHOW + "import precfix.api", **{VARIABLE: "0"}).stdout == "0\n"


def test_an_onnx_runtime_that_is_loaded_already_is_told_to_stop():
    loaded = "types.SimpleNamespace(disable_telemetry_events=lambda: print('off'))"
    code = f"import sys, types; sys.modules['onnxruntime'] = {loaded}; import precfix"
    assert python(code).stdout == "off\n"


@pytest.mark.parametrize(
    ("module", "command"),
    [("typer", "--help"), ("pydantic", "batch x"), ("numpy", "repair x"), ("onnx", "doctor")],
)
def test_ctrl_c_during_an_import_ends_quietly(module, command):
    interrupt = AT_IMPORT.format(module=module, action="signal.raise_signal(signal.SIGINT)")
    in_a_terminal = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    done = python(interrupt + in_a_terminal + MAIN, *command.split())
    assert (done.returncode, done.stderr) == (130, "")

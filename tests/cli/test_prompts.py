"""ssh's prompts on a terminal that also shows the progress line."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests import zoo
from tests.fake_tensorrt.sshd import write_script

# It asks on precfix's terminal, and then fails as after a wrong password.
SSH = "printf 'Password: ' > /proc/$PPID/fd/2; exit 255"
# The progress line hides the cursor for as long as it is being drawn.
HIDE_CURSOR, SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"


@pytest.mark.parametrize("command", [["doctor"], ["repair", "model.onnx"]])
def test_nothing_is_drawn_over_a_password_prompt(command, tmp_path):
    zoo.HEALTHY.save(tmp_path)
    folder = write_script(tmp_path / "bin/ssh", SSH).parent
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "TERM": "xterm"}
    screen, terminal = pty.openpty()
    words = [sys.executable, "-m", "precfix", *command, "--host", "board"]
    with subprocess.Popen(words, cwd=tmp_path, env=variables, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # the terminal has closed
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    before, prompt, after = shown.partition(b"Password: ")
    assert process.returncode == 3 and prompt and HIDE_CURSOR not in after
    assert before.rindex(HIDE_CURSOR) < before.rfind(SHOW_CURSOR)

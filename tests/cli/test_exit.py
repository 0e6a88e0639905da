import subprocess
import sys


def test_fast_exit_prints_only_error_message():
    program = (
        "from ddb.startup import collect_garbage_rarely; collect_garbage_rarely();"
        "import timm, sys; sys.exit('Error: the only line')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "Error: the only line\n")

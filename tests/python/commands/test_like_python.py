"""`freebench run x.py` against `python x.py`: the same output, files and exit status."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

SCRIPTS = {
    "a checkpoint at exit": """
        import atexit, pickle, torch
        class Config: pass
        atexit.register(lambda: pickle.dump(Config(), open("saved", "wb")))""",
    "a checkpoint in a late thread": """
        import pickle, threading, torch
        class Config: pass
        def save():
            threading.main_thread().join()
            pickle.dump((Config(), (torch.ones(2) * 2).tolist()), open("saved", "wb"))
        threading.Thread(target=save).start()""",
    "its own names": """
        import sys, torch
        print(sys.argv, sys.orig_argv[1:], __name__, __package__, __spec__, __file__, sorted(globals()), sys.path)
        print(sys.flags, bool(sys._getframe().f_back), sys.gettrace(), sys.getprofile())
        print([type(each).__name__ for each in sys.meta_path if type(each).__module__ != "wrapt.importer"])""",
    "a local module after torch": "import torch, html; print(html.escape, html.__file__)",
    "a local module before torch": "import html, torch, sys; print(html is sys.modules['html'], html.escape)",
    "no torch": "import sys; print('torch' in sys.modules, 'json' in sys.modules, 'freebench' in sys.modules)",
    "threads set in the script": """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        print(torch.get_num_threads())""",
    "an exit code": "import sys, torch; sys.exit(7)",
    "an exit message": "import torch; raise SystemExit('no data')",
    "no clean exit": "import os, torch; print('so far', flush=True); os._exit(5)",
    "a traceback": """
        import torch
        def step():
            try:
                torch.ones(2) @ torch.ones(3)
            except RuntimeError as error:
                raise ValueError("bad batch") from error
        step()""",
    "a syntax error": "import torch\ndef (",
    "its own excepthook": "import sys, torch; sys.excepthook = lambda *error: print('hook', error[0]); 1 / 0",
    "standard input": "import sys, torch; print(torch.tensor([float(each) for each in sys.stdin]).sum())",
    "a signal that it handles": """
        import os, signal, sys, torch
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w").write("on a signal"), sys.exit(9)))
        os.kill(os.getpid(), signal.SIGTERM)""",
    "a signal that kills it": "import os, signal, torch; os.kill(os.getpid(), signal.SIGTERM)",
    "ctrl-c": "import signal, torch; signal.raise_signal(signal.SIGINT)",
    "its signal handlers": "import signal, torch; print([signal.getsignal(each) for each in range(1, 18)])",
    "a subprocess": """
        import subprocess, sys, torch
        subprocess.run([sys.executable, "-c", "import sys; print(sys.path, 'torch' in sys.modules)"])
        subprocess.run("echo from a shell", shell=True)""",
    "a spawned helper with a class of __main__": """
        import multiprocessing
        class Job:
            def __call__(self):
                print("in", __name__)
        if __name__ == "__main__":
            import torch
            helper = multiprocessing.get_context("spawn").Process(target=Job())
            helper.start(), helper.join()""",
    "a fork": """
        import os, sys, torch
        if os.fork() == 0:
            sys.exit(int(torch.ones(3).sum()))
        print(os.wait()[1])""",
    "another working folder": "import os; os.mkdir('run'); os.chdir('run'); import torch; open('log', 'w').write('x')",
    "torch imported by a thread": """
        import threading
        loader = threading.Thread(target=__import__, args=["torch"])
        loader.start(), loader.join()
        import torch
        print(torch.ones(2) * 2)""",
    "itself run again": """
        import os, sys, torch
        if len(sys.argv) < 4:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
        print(sys.argv)""",
    "closed streams": "import sys, torch; print(torch.ones(1) * 2); sys.stdout.close(); sys.stderr.close()",
    "seeded training": """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.randn(3, 4)).sum().backward(), optimizer.step()
        open("weights", "wb").write(model[0].weight.detach().numpy().tobytes())""",
}
CASES = {name: (source, ["app/x.py"], []) for name, source in SCRIPTS.items()}
CASES["as a module"] = (SCRIPTS["its own names"].replace("__spec__,", "__spec__.name,"), ["-m", "app.x"], [])
CASES["as a folder"] = ("import sys, torch; print(sys.argv, sys.path[0])", ["app"], [])
for name in ("an exit code", "standard input", "a signal that kills it", "a traceback"):
    CASES[f"{name}, under a gate"] = (SCRIPTS[name], ["app/x.py"], ["--fail-on", "low"])


def start(folder, source, arguments):
    (folder / "app").mkdir(parents=True)
    for name in ("x", "__main__"):
        (folder / f"app/{name}.py").write_text(textwrap.dedent(source))
    (folder / "app/html.py").write_text("print('imported'); escape = unescape = 'local'")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-B", *arguments, "--lr", "a b"], cwd=folder, text=True, **pipes)


def outcome(folder, process):
    streams = [text.replace(str(folder), "") for text in process.communicate("1\n2\n", timeout=120)]
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return process.returncode, streams, files


@pytest.mark.parametrize("name", CASES)
def test_the_program_cannot_tell(name, tmp_path):
    source, program, flags = CASES[name]
    launcher = ["-m", "freebench", "run", "--quiet", "--out", str(tmp_path / "out"), *flags]
    folders = tmp_path / "plain", tmp_path / "watched"
    processes = start(folders[0], source, program), start(folders[1], source, [*launcher, *program])
    plain, watched = map(outcome, folders, processes)
    assert watched == plain
    assert (tmp_path / "out/report.json").exists()


@pytest.mark.parametrize("flags", [[], ["--fail-on", "low"]])
@pytest.mark.parametrize("from_terminal", [False, True])
def test_an_interrupt_for_the_launcher_reaches_the_program_once(flags, from_terminal):
    Path("x.py").write_text(
        "import signal, sys, time\nheard = []\nsignal.signal(signal.SIGINT, lambda *_: heard.append(1))\n"
        "print('ready', flush=True)\nwhile not heard: time.sleep(0.01)\ntime.sleep(0.5)\nsys.exit(10 + len(heard))"
    )
    keyboard, terminal = pty.openpty()
    take_terminal = (lambda: os.close(os.open(os.ttyname(terminal), os.O_RDWR))) if from_terminal else None
    command = [sys.executable, "-m", "freebench", "run", "--quiet", *flags, "x.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=take_terminal) as job:
        job.stdout.readline()
        os.write(keyboard, b"\x03") if from_terminal else job.send_signal(signal.SIGINT)
    assert job.returncode == 11

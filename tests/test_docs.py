"""The pages' commands and Python run from an installed package, and what they quote is real."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tyro
from helpers import checkpoint

from bench.__main__ import BENCHMARKS
from briskrl.command import COMMANDS
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import load

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = re.compile(r"pip install|cuda|--slurm|benchmark\.sh")  # such a line is parsed, and not run
SHORTER = {  # in the pages
    "--seeds 1 2 ": "--seeds 1 ",
    "seeds = [1, 2, 3]": "seeds = [1]",
    "(1, 2, 3)": "(1, 2)",
    "60_000, save_every = 10_000": "300, save_every = 150",
    "n_trials=20": "n_trials=2",
    "--episodes 100": "--episodes 1",
    "--modes eager compile": "--modes eager",
    "--grid learning_rate=1e-3,3e-4 'hidden": "--seeds 1 --grid learning_rate=1e-3 'hidden",
    "norm_adv=true,false": "norm_adv=false",
    "MountainCar-v0 Acrobot-v1 --tuned": "Acrobot-v1 --tuned --seeds 1",
    "--ranges Cart": "--metric eval/return_mean --ranges Cart",  # a short run ends no episode of Acrobot
    "--steps 6000": "--steps 110",
    "--scripts ppo dqn": "--scripts dqn",
    "[64,64],[256,256]": "[64,64]",
    "--learning-starts 500": "--batch-size 2",
    "check my_sac.py --": "check my_sac.py --modes eager --",
}
SHORT_RUNS = """
    args.total_timesteps = min(args.total_timesteps or 300, 300)
    args.eval_episodes = min(args.eval_episodes, 1)
    args.learning_starts = min(vars(args).get("learning_starts", 0), 280)
    args.compile = False
    args.compile_env = False
    args.num_steps = 16
    for name in ("learning_starts", "compile_env", "num_steps"):
        if name not in Args.__annotations__:
            delattr(args, name)
    on_cpu = """


def blocks(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text().replace("\\\n", ""), re.S)


def install(source):
    """A venv's variables. It has our libraries, but not our editable install, whose .pth files it doesn't run."""
    for name in ("algos", "briskrl", "recipes"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{Path('venv/bin').resolve()}{os.pathsep}{env['PATH']}"
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    site = next(Path("venv").glob("lib/*/site-packages"))
    subprocess.run(["venv/bin/pip", "uninstall", "-qy", "setuptools"], check=True)  # ours is newer
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(["bash", "-ec", source], env=env, check=True)
    shutil.rmtree("source")
    for script in site.glob("briskrl/algos/*.py"):
        script.write_text(script.read_text().replace("\n    on_cpu = ", SHORT_RUNS))
    Path("project").mkdir()
    return env, site / "briskrl/algos"


def run(page, env):
    """The output of a page's blocks. One whose first line names a file is saved as that."""
    output = ""
    for language, code in blocks(ROOT / "docs" / page):
        for long, short in SHORTER.items():
            code = code.replace(long, short)
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path("project", file[1]).write_text(code)
        elif language == "sh" or "import " in code:  # Python without an import is a fragment
            code = "\n".join(line for line in code.splitlines() if language != "sh" or not ELSEWHERE.search(line))
            words = ["bash", "-ec", code] if language == "sh" else ["python", "-c", code]
            result = subprocess.run(words, cwd="project", env=env, capture_output=True, text=True)
            assert result.returncode == 0, code + result.stdout + result.stderr
            output += result.stdout
    return output


PIP = "pip install -q --no-deps --no-index --no-build-isolation --ignore-installed"
WHEEL = f"python -m build --wheel --no-isolation -o . source > build.log; {PIP} *.whl"
GIT = f"cd source; git init -q; git add .; git -c user.name=a -c user.email=a commit -qm a; {PIP} git+file://$PWD"


@pytest.mark.parametrize("source", [WHEEL, GIT], ids=["wheel", "git"])
@pytest.mark.quick("git")
def test_a_copy_goes_from_check_to_export(source):
    env, _ = install(source)
    output = run("your-project.md", env)
    project = Path("project")
    assert "class NStepReplay(" in next(project.glob("runs/mine/Mine/**/script.py")).read_text()
    assert "4 saved steps: 0 evaluated, 4 to go" in output and "acted as the policy does" in output
    assert re.search(r"CartPole-v1 & \$\S+\$ & \$\S+\$", (project / "runs/mine/report/paper.tex").read_text())
    assert (project / "runs/mine/report/steps.pdf").read_bytes().startswith(b"%PDF")
    assert re.search(r"^action [01]$", output, re.M)
    shutil.copytree(ROOT / "tests/stored/4-vector/ppo_atari_fast", "old")  # whose env is bench.envs:Catch-v0
    resume = "briskrl convert old new; python new/script.py --run-dir=new --resume --total-timesteps=80"
    subprocess.run(["bash", "-ec", resume], env=env, check=True)
    assert checkpoint("new")["global_step"] == 80
    assert subprocess.run(["python", "-c", "import bench"], env=env, capture_output=True).returncode == 1
    assert {*os.listdir(project)} == {"my_dqn.py", "mine.toml", "results", "runs", "policy.onnx"}


@pytest.mark.parametrize(
    ("pages", "shown"),
    [
        ("usage studies policies", "(?s)With entropy.*sampled return"),
        ("recipes vector atari memory editing", "Looked at the first"),
    ],
)
def test_the_pages_run(pages, shown):
    env, package = install(WHEEL)
    for name in ("sac", "dqn", "ppo"):
        shutil.copy(package / f"{name}_fast.py", f"project/my_{name}.py")
    assert re.search(shown, "".join(run(f"{page}.md", env) for page in pages.split()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_for_other_machines_parse_and_links_lead_somewhere(page):
    lines = [line for language, code in blocks(page) if language == "sh" for line in code.splitlines()]
    for words in [shlex.split(line, comments=True) for line in lines if ELSEWHERE.search(line)]:
        if words[0] == "python" and words[1].endswith(".py"):
            load(ROOT / words[1]).parse_args(words[2:])
        elif words[:2] == ["python", "-m"]:
            load(words[2].removeprefix("briskrl.")).parse_args(words[3:])
        elif words[0] in ("briskrl", "./benchmark.sh"):
            module = __import__((COMMANDS | BENCHMARKS)[words[1]], fromlist=["Options"])
            tyro.cli(module.Options, args=words[2 : [*words, "--"].index("--")])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_readme_s_speed_ups_are_the_scripts_own_lines():
    quotes = re.findall(r"```python\n# (\w+\.py)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert len(quotes) >= 5
    for name, code in quotes:
        source = re.sub(r"(?m)^ +", "", (ROOT / "algos" / name).read_text())
        assert re.sub(r"(?m)^ +", "", code) in source, code

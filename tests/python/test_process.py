"""How Plait shares a process: imports, OpenMP, fork and exit."""

import pytest

from processes import run_python


def test_generation_imports_only_what_it_needs(tiny):
    program = """
import sys, plait
generator = plait.Generator(sys.argv[1])
generator.generate("the cat", max_new_tokens=2)
print(sorted({"torch", "transformers", "numpy", "jinja2", "huggingface_hub", "asyncio"} & set(sys.modules)))
generator.generate([{"role": "user", "content": "the cat"}], max_new_tokens=2)
print(sorted({"torch", "transformers", "numpy"} & set(sys.modules)))
"""
    assert run_python(program, tiny).split() == ["[]", "[]"]


@pytest.mark.parametrize("order", ["plait, torch", "torch, plait"])
def test_one_openmp_runtime_beside_torch(tiny, order):
    program = f"""
import re, sys, {order}
plait.Generator(sys.argv[1], threads=2).generate("the cat", max_new_tokens=2)
torch.ones(300, 300) @ torch.ones(300, 300)
print(*set(re.findall(r"\\S*/lib[gi]?omp[^/\\s]*", open("/proc/self/maps").read())))
"""
    assert len(run_python(program, tiny).split()) == 1


def test_a_forked_child_gets_errors_and_may_load_its_own_model(tiny):
    program = """
import os, sys, plait
generator = plait.Generator(sys.argv[1], threads=2)
expected = generator.generate([[5]], max_new_tokens=9)
request = generator.submit([5], max_new_tokens=3000, eos_token_id=[])
if os.fork() == 0:
    for use in (lambda: generator.generate([[5]]), request.result):
        try:
            use()
        except plait.Error as error:
            print("fork" in str(error))
    del generator, request
    print(plait.Generator(sys.argv[1], threads=2).generate([[5]], max_new_tokens=9) == expected)
    sys.exit()
print(os.wait()[1], len(request.result().tokens))
"""
    assert run_python(program, tiny).split() == ["True", "True", "True", "0", "3000"]


def test_exit_with_work_in_flight(tiny):
    program = """
import itertools, sys, threading, plait
generator = plait.Generator(sys.argv[1])
endless = {"max_new_tokens": 100_000, "eos_token_id": []}
request = generator.submit([5], **endless)
threading.Thread(target=lambda: list(generator.submit([6], **endless)), daemon=True).start()
results = generator.map(itertools.repeat("the cat"), max_new_tokens=2)
print(len(next(results).tokens))
"""
    assert run_python(program, tiny) == "2\n"


def test_requests_need_no_file_descriptors(tiny):
    program = """
import resource, sys, plait
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print(len(plait.Generator(sys.argv[1]).generate([[5]] * 500, max_new_tokens=1)))
"""
    assert run_python(program, tiny) == "500\n"

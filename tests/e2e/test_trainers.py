"""Real Lightning, transformers, Accelerate, Hydra and torchrun jobs."""

import json
import socket

import pytest
from conftest import GRADIENTS, MODEL, QUICK, TRAINING, recent
from test_run_steps import assert_switched, calls_per_step

LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch, _):
        self.net(batch[0])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = lambda batches: torch.utils.data.DataLoader([(x, y)] * batches, batch_size=None)
lightning.Trainer({}, accelerator="cpu", enable_progress_bar=False).fit(Task(), loader(10**5), loader(20))
"""
GPT = """
import torch, transformers
config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config)
"""
DDP = """
import os, time
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
rank = torch.distributed.get_rank()
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(port, *options):
    return ["--", "torchrun", "--master-addr=127.0.0.1", f"--master-port={port}", *options, "train.py"]


@pytest.mark.parametrize(
    "arguments",
    ['precision="bf16-mixed"', pytest.param('precision="32-true", devices=2, strategy="ddp"')],
)
@recent
def test_lightning(project, arguments):
    project.write(MODEL, LIGHTNING.format(arguments))
    before = project.files()
    result = project.call("run", *QUICK, "train.py")
    assert_switched(result)
    assert result.record["script"]["framework"] == "lightning"
    assert result.record["script"]["site"][1] == (19 if "ddp" in arguments else 13)
    assert calls_per_step(result, "aten::addmm") == 2
    assert len(result.record["ranks"]) == (2 if "ddp" in arguments else 0)
    assert project.files() == before


@recent
def test_fabric_under_hydra_with_activation_checkpointing(project):
    result = project.run(
        MODEL,
        """
        import os, hydra, lightning
        from torch.utils.checkpoint import checkpoint
        class Frugal(nn.Sequential):
            def forward(self, x): return checkpoint(super().forward, x, use_reentrant=False)
        @hydra.main(version_base=None)
        def main(_):
            os.chdir(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
            fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
            net, optimizer = fabric.setup(Frugal(model), torch.optim.Adam(model.parameters()))
            while True:
                fabric.backward(nn.functional.cross_entropy(net(x), y)); optimizer.step(); optimizer.zero_grad()
        main()
        """,
    )
    assert_switched(result)
    assert result.record["script"]["framework"] == "fabric"
    assert list(project.files()) == ["train.py"]


@recent
def test_hugging_face_trainer(project):
    result = project.run(
        GPT,
        """
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 10**5
        arguments = transformers.TrainingArguments(
            "out", bf16=True, use_cpu=True, gradient_accumulation_steps=2, save_steps=5, save_total_limit=1)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        """,
    )
    assert_switched(result)
    assert result.record["script"]["framework"] == "transformers"
    assert list(project.files()) == ["train.py"]


@recent
def test_generate(project):
    result = project.run(
        GPT, "model.eval()\nwhile True: model.generate(torch.ones(1, 4).long(), min_new_tokens=3, max_new_tokens=3)"
    )
    assert_switched(result)
    assert calls_per_step(result, "aten::addmm") == 3 * 4


@recent
def test_accelerate_launch(project):
    project.write(
        MODEL,
        """
        import accelerate
        accelerator = accelerate.Accelerator()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        while True:
            accelerator.backward(nn.functional.cross_entropy(model(x), y)); optimizer.step(); optimizer.zero_grad()
        """,
    )
    result = project.call("run", *QUICK, "--", "accelerate", "launch", "--cpu", "--mixed_precision=bf16", "train.py")
    assert_switched(result)
    assert result.record["subject"] == "as-written"
    assert result.record["script"]["framework"] == "accelerate"


@pytest.mark.parametrize(
    "compiling",
    [
        "model = torch.compile(model, backend='aot_eager')",
        "model = torch.compile(lambda x, net=model: net(x), backend='aot_eager')",
    ],
)
@recent
def test_compiled_already(project, compiling):
    result = project.run(TRAINING, compiling, "\nwhile True: train()")
    assert_switched(result)
    assert result.record["script"]["compiled"]


@recent
def test_a_compiled_function_that_holds_the_backward_pass_is_training(project):
    step = "step = torch.compile(lambda x, net=model: net(x).sum().backward(), backend='aot_eager')"
    result = project.run(TRAINING, step, "\nwhile True: step(torch.randn(16, 32))")
    assert result.record["script"]["trains"]


def test_a_straggler_is_blamed_for_its_own_cause(project):
    project.write(
        GRADIENTS,
        DDP,
        """
        def batches():
            while True:
                time.sleep(0.05 * rank)
                yield torch.randn(16, 32)
        for x in batches(): train()
        """,
    )
    result = project.call("run", *QUICK, *torchrun(free_port(), "--nproc-per-node=2"))
    assert result.rules[0] == "input-bound"
    first, second = (rank["ledger"] for rank in result.record["ranks"])
    assert first["communication"] > second["communication"]


def test_ranks_that_one_slurm_task_spawns_are_one_node(project):
    project.env |= {"SLURM_NTASKS_PER_NODE": "1"}
    result = project.run(
        MODEL,
        f"""
        def main(rank):
            torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            wrapped = nn.parallel.DistributedDataParallel(model)
            while True: wrapped(x).sum().backward()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """,
    )
    assert len(result.record["ranks"]) == 2


def test_a_rank_that_dies_ends_the_job_with_its_error(project):
    project.write(
        GRADIENTS, DDP, "for step in range(10**6):\n    train()\n    assert not (rank and step == 3), 'bad shard'"
    )
    assert "bad shard" in project.call("run", *QUICK, *torchrun(free_port(), "--nproc-per-node=2"), code=3).err


def test_two_nodes_give_one_report(project, tmp_path):
    project.write(GRADIENTS, DDP, "while True: train()")
    port = free_port()
    nodes = [
        project.start(
            "run", *QUICK, "--json", tmp_path / f"{node}.json", *torchrun(port, "--nnodes=2", f"--node-rank={node}")
        )
        for node in (0, 1)
    ]
    leader, follower = (project.finish(process, 0, tmp_path / f"{node}.json") for node, process in enumerate(nodes))
    assert_switched(leader)
    assert len(leader.record["ranks"]) == 2
    assert follower.record is None
    assert "node of rank 0" in follower.out
    assert not project.processes()


@recent
@pytest.mark.parametrize("comparing", [False, True])
def test_fsdp_with_a_mixed_precision_policy_does_not_pass_for_fp32(project, comparing):
    project.write(
        MODEL,
        """
        from torch.distributed import fsdp
        torch.distributed.init_process_group("gloo")
        policy, cpu = fsdp.MixedPrecision(param_dtype=torch.bfloat16), torch.device("cpu")
        model = fsdp.FullyShardedDataParallel(model, device_id=cpu, mixed_precision=policy)
        while True: model(x).sum().backward()
        """,
    )
    options = ["--env", "UNUSED=1"] * comparing
    result = project.call("run", *QUICK, *options, *torchrun(free_port(), "--nproc-per-node=2"))
    if comparing:
        result.record = json.loads(next(project.home.glob("runs/*/2/record.json")).read_text())
    assert (result.record["subject"], result.variant("as-written")["ran_in"]) == ("as-written", "bf16")
    assert result.variant("fp32")["error"] == "could not be switched: its operators ran in bf16"
    assert "fp32 could not be measured" in result.record["verdict"]
    assert "FSDP's mixed precision policy" in next(
        n["text"] for n in result.record["notes"] if n["topic"] == "fixed-half"
    )

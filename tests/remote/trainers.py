"""Logs in the formats of common trainers, as their sources print them, with made-up numbers.

Each function gives what is printed at step `n` of STEPS. Any loss that is no training step's is OTHER.
"""

from collections.abc import Callable
from typing import NamedTuple

STEPS, EPOCH, EVAL_EVERY, OTHER = 120, 40, 40, 77.7
ABSL = "I1230 10:22:01.025554 139872 "


class Trainer(NamedTuple):
    prints: Callable[[int, float], str]
    every: int = 1  # steps between its values
    first: int = 1  # the step that it gives its first value
    words: str = "step 100"  # for its progress at step 100


def loss_at(step):
    return round(9 - step / 16, 2)


def log_of(trainer, last=STEPS, loss=loss_at, first=1):
    return "".join(trainer.prints(step, loss(step)) for step in range(first, last + 1))


def tqdm(label, n, total, postfix=""):
    left = f"{(total - n) // 10:02}:{(total - n) % 10 * 6:02}" if n else "?"
    return f"\r{label}{100 * n // total:3}%|███▌      | {n}/{total} [00:10<{left},  6.00s/it{postfix}]"


def at(condition, text):
    return text if condition else ""


def maxtext(n, loss):
    settings = (
        "Config param abort_on_nan_loss: True\nConfig param eval_steps: 8\nConfig param steps: 120\n"
        "Config param target_eval_loss: 0.0\nConfig param z_loss_multiplier: 0.0\n"
    )
    evaluation = "".join(
        f"Completed eval step: {k}, seconds: 0.1, running loss={OTHER}, running perplexity=9.1\n"
        for k in range(60)
    )
    return (
        at(n == 1, settings)
        + f"{ABSL}max_logging.py:40] completed step: {n}, seconds: 1.353, TFLOP/s/device: 167.038, "
        f"Tokens/s/device: 3632.072, total_weights: 1572864, loss: {loss:.3f}, lm_loss: {OTHER}\n"
        + at(
            n % EVAL_EVERY == 0,
            f"{evaluation}Completed eval after train step {n}, loss=55.5, avg_z_loss=0.0\n",
        )
    )


def levanter(n, loss):
    start = "2026-12-30T10:22:01 - 0 - "
    logged = f"{start}tqdm_loggable.tqdm_logging - tqdm_logging.py:145 - INFO :: Progress on:"
    evaluation = (
        f"{logged}eval 5.00it/90.0it rate:3.5it/s remaining:00:20 elapsed:00:01 postfix:-\n"
        f"{start}levanter.eval - eval.py:232 - INFO :: eval loss: {OTHER}\n"
        f"{start}levanter.eval - eval.py:252 - INFO :: wikitext loss: {OTHER}\n"
    )
    return (
        f"{logged}train {n:#.3g}it/120it rate:6.0s/it remaining:02:00 elapsed:17:46 postfix:loss={loss}\n"
    ).replace(".it", "it") + at(n % EVAL_EVERY == 0, evaluation)


def axlearn(n, loss):
    start = f"{ABSL}trainer.py:403] gpt_trainer process   0 step {n: 8d}] "
    evaluation = f"{ABSL}evaler.py:789] evaler_validation: Process 0 step {n}: metrics={{'loss': {OTHER}}}\n"
    return (
        f"{start}loss={loss} aux={{'aux_loss': {OTHER}, 'metrics': {{'loss': {OTHER}}}}}\n"
        f"{start}Average step time: 0.61 seconds\n" + at(n % EVAL_EVERY == 0, evaluation)
    )


def t5x(n, loss):
    start = f"{ABSL}logging_writer.py:48] [{n}] collection="
    values = f"accuracy=0.4, cross_ent_loss={OTHER}, loss={loss}, loss_per_all_target_tokens=0.1, z_loss=0.2"
    return (
        at(n % EPOCH == 1, f"{ABSL}train.py:700] Epoch {n // EPOCH} of 3\nTraining for 40 steps.\n")
        + f"{ABSL}trainer.py:509] Training: step {n}\n"
        + at(n % 10 == 0, f"{start}train {values}\n")
        + at(n % 5 == 0, f"{start}training_eval/c4_v220 accuracy=0.3, loss={OTHER}\n")
    )


def big_vision(n, loss):
    start = f"{ABSL}utils.py:1231] \x1b[35m[{n}]\x1b[0m "
    note = f"Steps:{n}/120 [{n / 120:.1%}]\nWalltime:10m0s (4s eval)\nETA:2m0s\nTotal train time:12m0s\n"
    return at(
        n % 10 == 0,
        f"{start}l2_grads = 1.5\n{start}training_loss = {loss}\n{ABSL}train.py:125] NOTE: {note}",
    ) + at(n % EVAL_EVERY == 0, f"{start}val/loss = {OTHER}\n{start}minival/loss = {OTHER}\n")


def flax_imagenet(n, loss):
    start = f"{ABSL}logging_writer.py:48] [{n}] "
    notes = f"{ABSL}local.py:41] Setting work unit notes: 0.2 steps/s, {n / 1.2:.1f}% ({n}/120), ETA: 2m\n"
    evaluation = f"eval epoch: {n // EPOCH}, loss: {OTHER}, accuracy: 9.10\n{start}eval_loss={OTHER}\n"
    return at(
        n % 10 == 0, f"{start}steps_per_second=0.2, train_accuracy=0.1, train_loss={loss}\n{notes}"
    ) + at(n % EPOCH == 0, evaluation)


def flax_mnist(n, loss):
    return f"{ABSL}train.py:148] epoch:{n: 3d}, train_loss: {loss:.4f}, test_loss: {OTHER}\n"


def easylm(n, loss):
    values = (
        f"{{'accuracy': array(0.4, dtype=float32),\n 'dataset_total_tokens': 8192,\n 'eval_loss': {OTHER},\n"
        f" 'grad_norm': array(1.5, dtype=float32),\n 'loss': array({loss}, dtype=float32),\n 'step': {n}}}"
    )
    bar = tqdm("", n, 120).replace("|███▌      |", "")
    return at(n % 10 == 0, f"\r    \r\n{values}\n\n") + bar


def hugging_face(n, loss):
    epoch, bar = round(n / EPOCH, 2), tqdm("", n, 120)
    evaluation = "".join(f"\n{tqdm('', k, 200)}\x1b[A" for k in range(0, 201, 50))
    summary = (
        f"{{'train_runtime': 116.1, 'train_loss': {OTHER}, 'epoch': 3.0}}\n***** train metrics *****\n"
        f"  epoch                    =        3.0\n  train_loss               =     {OTHER}\n"
    )
    return (
        at(n == 1, f"{tqdm('Loading checkpoint shards: ', 2, 2)}\n  Total optimization steps = 120\n")
        + bar
        + at(
            n % 10 == 0,
            f"\r   \r{{'loss': '{loss}', 'grad_norm': 'nan', 'epoch': '{epoch}'}}\n{bar}",
        )
        + at(n % EVAL_EVERY == 0, f"{evaluation}\r  \r{{'eval_loss': {OTHER}, 'epoch': {epoch}}}\n")
        + at(n == STEPS, summary)
    )


def hugging_face_flax(n, loss):
    return (
        tqdm("Training...: ", (n - 1) % EPOCH + 1, EPOCH)
        + at(n % 10 == 0, f"\rStep... ({n} | Loss: {loss}, Learning Rate: 0.0003)\n")
        + at(n % EVAL_EVERY == 0, f"Step... ({n} | Eval Loss: {OTHER} | Eval Perplexity: 9.1)\n")
    )


def torchtitan(n, loss):
    start = "[rank0]:[titan] 2026-12-30 10:22:01,025 - root - INFO - "
    rest = "\x1b[36mmemory: 12.50GiB(13.16%)  \x1b[34mtps: 10,050  \x1b[35mmfu: 35.20%\x1b[39m\n"
    return f"{start}\x1b[31mstep: {n:2}  \x1b[32mloss: {loss:8.5f}  grad_norm:  1.5000  {rest}" + at(
        n % EVAL_EVERY == 0, f"{start}\x1b[33mvalidate step: {n:2}  \x1b[32mloss: {OTHER}  {rest}"
    )


def pytorch_xla(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    lines = [
        f"| Training Device=xla:0/{rank} Epoch={epoch + 1} Step={step} Loss={loss:.5f} Rate=9.10\n"
        for rank in range(4)
    ]
    test = f"| Test Device=xla:0/0 Step=0 Epoch={epoch + 1} Time=10:22:01\nEpoch {epoch + 1} test end\n"
    return "".join(lines) + at(n % EPOCH == 0, test)


def keras(n, loss):
    epoch, step = divmod(n - 1, EPOCH)

    def bar(step, total, values):
        left = f"\x1b[1m{(total - step) * 6 // 60}:{(total - step) * 6 % 60:02}\x1b[0m"
        drawn = "\x1b[32m━━━\x1b[0m\x1b[37m━━\x1b[0m"
        return f"\b\b\b\r\x1b[1m{step:2}/{total}\x1b[0m {drawn} {left} 6s/step - {values}"

    return (
        at(step == 0, f"Epoch {epoch + 1}/3\n")
        + bar(step + 1, EPOCH, f"accuracy: 0.4000 - loss: {loss:.4f}")
        + at(n % EPOCH == 0, f" - val_accuracy: 0.3000 - val_loss: {OTHER}\n")
        + at(n == STEPS, "".join(bar(k, 9, f"loss: {OTHER}") for k in range(1, 10)) + "\n")
    )


def lightning(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    validation = "".join(f"\n{tqdm('Validation DataLoader 0: ', k, 79)}\x1b[A" for k in (0, 40, 79))
    values = f", v_num=0, train_loss_step={loss}, val_loss={OTHER}, train_loss_epoch={OTHER}"
    return (
        at(n == 1, tqdm("Sanity Checking DataLoader 0: ", 2, 2))
        + tqdm(f"Epoch {epoch}: ", step + 1, EPOCH, values)
        + at(n % EPOCH == 0, validation)
    )


def nanogpt(n, loss):
    return (
        at(n == 1, "max_iters = 120\nlr_decay_iters = 100\n")
        + at(n % EVAL_EVERY == 1, f"step {n}: train loss {OTHER}, val loss {OTHER}\n")
        + f"iter {n}: loss {loss:.4f}, time 612.50ms, mfu 35.20%\n"
    )


WITH_TIME = "step 100/120, 2m left"
IN_EPOCH = "step 20/40, ETA 2m"
TRAINERS = {
    "MaxText": Trainer(maxtext, words="step 100/120"),
    "Levanter": Trainer(levanter, words=WITH_TIME),
    "AXLearn": Trainer(axlearn),
    "T5X": Trainer(t5x, 10, 10),
    "big_vision": Trainer(big_vision, 10, 10, WITH_TIME),
    "Flax ImageNet": Trainer(flax_imagenet, 10, 10, WITH_TIME),
    "Flax MNIST": Trainer(flax_mnist, words=""),
    "EasyLM": Trainer(easylm, 10, 10, WITH_TIME),
    "Hugging Face Trainer": Trainer(hugging_face, 10, 10, WITH_TIME),
    "Hugging Face Flax": Trainer(hugging_face_flax, 10, 10),
    "torchtitan": Trainer(torchtitan),
    "PyTorch/XLA": Trainer(pytorch_xla, 1, 0, "epoch 3, step 19"),
    "Keras": Trainer(keras, words=f"epoch 3, {IN_EPOCH}"),
    "Lightning": Trainer(lightning, words=f"epoch 2, {IN_EPOCH}"),
    "nanoGPT": Trainer(nanogpt, words="step 100/120"),
}


# Formats that were first looked at after the reader was written. docs/curves.md has its score on them.


def paxml(n, loss):
    return f"{ABSL}summary_utils.py:690] [PAX STATUS] step_i: {n}, training loss: {loss}\n" + at(
        n % EVAL_EVERY == 0, f"{ABSL}programs.py:880] step: {n}, eval test c4 loss: {OTHER}\n"
    )


def maxdiffusion(n, loss):
    evaluation = f"  Mean eval loss for timestep 125: {OTHER}\nStep {n}, Final Average Eval loss: {OTHER}\n"
    return f"completed step: {n}, seconds: 0.6, TFLOP/s/device: 9.1, loss: {loss:.3f}\n" + at(
        n % EVAL_EVERY == 0, evaluation
    )


def tunix(n, loss):
    return (
        f"\rTrain step {n} training loss: {loss:f}  - training perplexity: 9.100000\n"
        + tqdm("Training: ", n, 120, f", _train_loss={loss}, _eval_loss={OTHER}").replace("s/it", "s/step")
        + at(n % EVAL_EVERY == 0, f"\nTrain step {n} eval loss: {OTHER} - eval perplexity: 9.1\n")
    )


def openpi(n, loss):
    return at(n % 10 == 0, f"\rStep {n}: grad_norm=1.5000, loss={loss:.4f}, param_norm=9.1\n") + tqdm(
        "", n, 120
    )


def nanochat(n, loss):
    return at(n % EVAL_EVERY == 1, f"Step {n:05d} | Validation bpb: {OTHER}\n") + (
        f"step {n:05d}/00120 ({n / 1.2:.2f}%) | loss: {loss:.6f} | lrm: 1.00 | dt: 612.50ms | "
        "tok/sec: 1,050,000 | epoch: 1 | total time: 10.00m | eta: 2.0m\n"
    )


def litgpt(n, loss):
    return (
        f"Epoch 1 | iter {4 * n} step {n} | loss train: {loss:.3f}, val: {OTHER} | "
        "iter time: 612.50 ms (step) remaining time: 0:02:00\n"
    ) + at(n % EVAL_EVERY == 0, f"iter {4 * n}: val loss {OTHER}, val time: 9.10 ms\n")


def megatron(n, loss):
    return (
        f" [2026-12-30 10:22:01] iteration {n:8d}/{120:8d} | consumed samples: {96 * n:12d} | "
        f"elapsed time per iteration (ms): 612.5 | global batch size:    96 | lm loss: {loss:.6E} | "
        "loss scale: 1.0 | number of nan iterations:   0 |\n"
    ) + at(n % EVAL_EVERY == 0, f" validation loss at iteration {n} | lm loss value: {OTHER} |\n")


def fairseq(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    start = "2026-12-30 10:22:01 | INFO | "
    ends = "".join(
        f"{start}{part} | epoch {epoch + 1} | loss {OTHER} | ppl 9.1\n" for part in ("valid", "train")
    )
    values = f"loss={loss}, nll_loss={OTHER}, num_updates={n}, loss_scale=32768"
    return f"{start}train_inner | epoch {epoch + 1:03}: {step + 1:6} / 40 {values}\n" + at(
        n % EPOCH == 0, ends
    )


def mmengine(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    return (
        f"12/30 10:22:01 - mmengine - INFO - Epoch(train) [{epoch + 1}][{step + 1:2}/40]  lr: 1.0e-03  "
        f"eta: 0:02:00  time: 0.6125  grad_norm: nan  loss: {loss:.4f}  loss_cls: {OTHER}\n"
    )


def mae(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    ends = (
        f"Averaged stats: lr: 0.0003  loss: {OTHER} ({OTHER})\n"
        f"Test:  [ 0/79]  eta: 0:00:10  loss: {OTHER} ({OTHER})\n* Acc@1 9.100 Acc@5 9.100 loss {OTHER}\n"
    )
    return (
        f"[10:22:01.025554] Epoch: [{epoch}]  [{step:2}/40]  eta: 0:02:00  lr: 0.000300  "
        f"loss: {loss:.4f} ({OTHER})  time: 0.6125\n"
    ) + at(n % EPOCH == 0, ends)


def timm(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    test = "".join(f"Test: [{k:>4d}/78]  Time: 0.1 (0.1)  Loss: {OTHER} ({OTHER})\n" for k in (0, 50, 78))
    return f"Train: {epoch} [{step:>4d}/40 ( 50%)]  Loss: {loss:#.3g} ({OTHER})  Time: 0.612s\n" + at(
        n % EPOCH == 0, test
    )


def dit(n, loss):
    return at(n % EPOCH == 1, f"[2026-12-30 10:22:01] Beginning epoch {n // EPOCH}...\n") + at(
        n % 10 == 0, f"[2026-12-30 10:22:01] (step={n:07d}) Train Loss: {loss:.4f}, Train Steps/Sec: 1.60\n"
    )


def olmo(n, loss):
    return f"[step={n}/120,epoch=0]\n    train/CrossEntropyLoss={loss}\n    train/Perplexity=9.1\n"


def open_clip(n, loss):
    epoch, step = divmod(n - 1, EPOCH)
    return (
        f"Train Epoch: {epoch} [{step + 1:2}/40 (50%)] Data (t): 0.1 Batch (t): 0.6, 9.1/s LR: 0.0003 "
        f"Contrastive_loss: {loss:#.5g} ({OTHER}) Loss: {loss:#.5g} ({OTHER})\n"
    ) + at(n % EPOCH == 0, f"Eval Epoch: {epoch + 1} [64 / 640]\tClip Loss: {OTHER}\t\n")


TRAINERS |= {
    "Paxml": Trainer(paxml),
    "MaxDiffusion": Trainer(maxdiffusion),
    "Tunix": Trainer(tunix, words=WITH_TIME),
    "openpi": Trainer(openpi, 10, 10, WITH_TIME),
    "nanochat": Trainer(nanochat, words=WITH_TIME),
    "LitGPT": Trainer(litgpt, words="epoch 1, step 100, ETA 2m"),
    "Megatron-LM": Trainer(megatron, words="step 100/120"),
    "fairseq": Trainer(fairseq, words="epoch 3, step 20/40"),
    "MMEngine": Trainer(mmengine, words=f"epoch 3, {IN_EPOCH}"),
    "MAE": Trainer(mae, 1, 0, "epoch 2, step 19/40, ETA 2m"),
    "timm": Trainer(timm, 1, 0, "epoch 2, step 19/40"),
    "DiT": Trainer(dit, 10, 10),
    "OLMo": Trainer(olmo, words="step 100/120"),
    "OpenCLIP": Trainer(open_clip, words="epoch 2, step 20/40"),
}

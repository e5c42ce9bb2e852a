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
IN_EPOCH = "step 20/40, 2m left in it"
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

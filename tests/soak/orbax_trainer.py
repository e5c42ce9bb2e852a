"""The soak's trainer: a small network, Adam, and Orbax's asynchronous saves. Only the soak runs it.

Usage: orbax_trainer.py FOLDER. It says there what it resumed from, and hurries once FOLDER/hurry exists.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

STEPS, SAVE_EVERY, STEP_SECONDS = 1600, 50, 0.05
WIDTHS = (32, 256, 256, 1)


def initial_state():
    keys = jax.random.split(jax.random.key(0), len(WIDTHS) - 1)
    shapes = zip(keys, WIDTHS, WIDTHS[1:], strict=False)
    weights = [jax.random.normal(key, (rows, columns)) / rows**0.5 for key, rows, columns in shapes]
    zeros = jax.tree.map(jnp.zeros_like, weights)
    return {"weights": weights, "mean": zeros, "variance": zeros}


def loss_of(weights, inputs):
    hidden = inputs
    for layer in weights[:-1]:
        hidden = jnp.tanh(hidden @ layer)
    return jnp.mean(((hidden @ weights[-1])[:, 0] - jnp.sin(inputs[:, :3].sum(axis=1))) ** 2)


@jax.jit
def train_step(state, step):
    inputs = jax.random.normal(jax.random.fold_in(jax.random.key(1), step), (32, WIDTHS[0]))
    loss, slopes = jax.value_and_grad(loss_of)(state["weights"], inputs)
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state["mean"], slopes)
    variance = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new**2, state["variance"], slopes)
    weights = jax.tree.map(lambda w, m, v: w - 1e-3 * m / (v**0.5 + 1e-8), state["weights"], mean, variance)
    return {"weights": weights, "mean": mean, "variance": variance}, loss


def main():
    outside, out, state = Path(sys.argv[1]), Path("out").resolve(), initial_state()
    options = ocp.CheckpointManagerOptions(save_interval_steps=SAVE_EVERY, max_to_keep=2)
    with ocp.CheckpointManager(out / "ckpt", options=options) as manager:
        done = manager.latest_step() or 0
        for step in manager.all_steps():  # the older one too, so that no torn step goes unnoticed
            manager.restore(step, args=ocp.args.StandardRestore(state))
        if done:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
        with (outside / "resumed").open("a") as resumed:
            resumed.write(f"{done}\n")
        with (out / "metrics.jsonl").open("a", buffering=1) as metrics:
            for step in range(done + 1, STEPS + 1):
                state, loss = train_step(state, step)
                metrics.write(json.dumps({"step": step, "loss": float(loss)}) + "\n")
                if step % SAVE_EVERY == 0:
                    manager.save(step, args=ocp.args.StandardSave(state))
                    print(f"step {step} loss {loss:.4f}")
                if not (outside / "hurry").exists():
                    time.sleep(STEP_SECONDS)
    (out / "weights").write_bytes(b"".join(np.asarray(layer).tobytes() for layer in state["weights"]))


if __name__ == "__main__":
    main()

"""Run one rank with no supervisor, as under torchrun, from the newest checkpoint.

The benchmarks compare against this. FAILSLOW_ASSIGNMENT names the job.
"""

from failslow.protocol.orders import Resume
from failslow.storage.checkpoints import CheckpointStore
from megatron_patches.runtime.channel import get_channel


def main() -> None:
    channel = get_channel()
    assignment = channel.assignment
    if steps := CheckpointStore(assignment.job.ckpt_dir).steps():
        launch = assignment.launch.model_copy(
            update={"resume": Resume(source="disk", step=steps[0])}
        )
        channel.assignment = assignment.model_copy(update={"launch": launch})
    if assignment.job.device == "cpu":
        from megatron_patches.emulation.cpu import redirect_cuda

        redirect_cuda()
    from megatron_patches.adapters.bundled.trainer import train

    train()


if __name__ == "__main__":
    main()

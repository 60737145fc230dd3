"""Run one rank under another launcher, such as torchrun, from an assignment file."""

from megatron_patches.channel import get_channel

if __name__ == "__main__":
    if get_channel().assignment.job.device == "cpu":
        from megatron_patches.cpu import redirect_cuda

        redirect_cuda()
    from megatron_patches.trainer.loop import train

    train()

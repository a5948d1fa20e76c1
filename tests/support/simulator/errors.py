class SimulatorError(Exception):
    """Its notes name the instruction and the kernel."""


class KernelFaultError(SimulatorError):
    """The kernel did something that a GPU would punish, at once or now and then."""


class UnsupportedError(SimulatorError):
    """The kernel may be right, but the simulator lacks something that it uses."""

"""qaic-util. It runs without site-packages, to start fast."""

import sys

from .machine import Machine, visible_chips


def main(root, argv):
    machine = Machine(root)
    physical = visible_chips(machine.state["chips"])
    chips = range(len(physical))
    match argv[1:]:
        case ["-q"]:
            shown = chips
        case ["-q", "-d", chip] | ["-d", chip, "-q"] if chip.isdigit() and int(chip) in chips:
            shown = [int(chip)]
        case ["-r", "-v"] | ["-v", "-r"]:
            _report_links(chips, machine.state["p2p"])
            return 0
        case _:
            usage = "qaic-util -q [-d QID], or qaic-util -r -v"
            print(f"Invalid arguments {argv[1:]}. Usage: {usage}", file=sys.stderr)
            return 1
    print(f"LRT QC_IMAGE_VERSION: STAND-IN.{machine.state['version']}")
    print(f"Number of devices: {len(chips)}")
    for number in shown:
        print(f"QID {number}")
        chip = physical[number]
        if not machine.ready([chip]):
            print("\tStatus:Error")
            continue
        cores, megabytes = machine.free(chip)
        print(
            "\tStatus:Ready",
            f"PCI Address:0000:{chip + 1:02x}:00.0",
            f"FW IMAGE_VARIANT:{machine.state['hardware'].replace('ai', 'AIC')}.REL",
            "Device Capabilities: HybridBoot+ MDP+",
            f"Dram Total:{machine.state['dram_mb']} MB",
            f"Dram Free:{megabytes} MB",
            f"Nsp Total:{machine.state['cores']}",
            f"Nsp Free:{cores}",
            f"SoC temperature(degree C):{40 + chip}.50",
            "SOC power(Watts):9.25",
            "Board power(Watts):48.00",
            f"Board serial:STAND-IN-{chip // 4}",
            sep="\n\t",
        )
    return 0


def _report_links(chips, p2p):
    """The real report's layout is not published. Only the mark `P2P+` is, so the rest is ours."""
    for chip in chips:
        print(f"QID {chip}\n\tPCI Address:0000:{chip + 1:02x}:00.0\n\tP2P{'+' if p2p else '-'}")

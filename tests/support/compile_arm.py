"""Compiles the loop over quantised weights for ARM, and prints how many dot products it has."""

from llvmlite import binding, ir
from numba.core import config


def main():
    config.CPU_FEATURES = "+neon,+dotprod"  # which the kernels read as they are imported
    from specserve.engine.kernels.cpu import groups

    module = ir.Module()
    for index, scheme in enumerate(groups.SCHEMES):
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 8)
        function = ir.Function(module, kind, f"panel{index}")
        builder = ir.IRBuilder(function.append_basic_block())
        groups._build_panels(builder, scheme, list(function.args))
        builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("aarch64-linux-gnu")
    machine = target.create_target_machine("neoverse-n1", config.CPU_FEATURES)
    print(machine.emit_assembly(binding.parse_assembly(str(module))).count("sdot"))


if __name__ == "__main__":
    main()

from fp4_moe_plugin.cli import main

main()

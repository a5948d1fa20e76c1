from fp4_moe_plugin.gpu_report.command import main

main()

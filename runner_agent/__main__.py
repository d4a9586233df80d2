from runner_agent.cli import main

main()

"""What an operator does to hosts, through Ansible."""

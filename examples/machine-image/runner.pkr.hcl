# packer init . && packer build -var source_ami=ami-... .
packer {
  required_plugins {
    amazon = { source = "github.com/hashicorp/amazon", version = ">= 1.3" }
  }
}

variable "source_ami" {
  type        = string
  description = "A Debian 12 or 13 image"
}

source "amazon-ebs" "runner" {
  ami_name                  = "gpu-runner-${formatdate("YYYYMMDD-hhmm", timestamp())}"
  source_ami                = var.source_ami
  instance_type             = "c6i.2xlarge" # the builder needs no GPU
  ssh_username              = "admin"
  ssh_clear_authorized_keys = true

  launch_block_device_mappings {
    device_name           = "/dev/xvda"
    volume_size           = 100
    delete_on_termination = true
  }
}

build {
  sources = ["source.amazon-ebs.runner"]

  provisioner "shell-local" {
    environment_vars = ["BUILDER=${build.Host}", "BUILDER_KEY=${build.SSHPrivateKey}"]
    inline = [
      "export BUILDER_FILES=$(mktemp -d); trap 'rm -rf \"$BUILDER_FILES\"' EXIT; umask 077",
      "printenv BUILDER_KEY >\"$BUILDER_FILES/key\"",
      "ssh-keyscan \"$BUILDER\" >\"$BUILDER_FILES/known_hosts\"",
      "gpu-runner provision --bake -i ${path.root}/builder.yml",
    ]
  }
}

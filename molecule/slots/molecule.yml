# Slots for all three services, with stand-in GPUs and a stand-in service.
prerun: false

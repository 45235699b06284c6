import os

# torchao's optimizers compile their step, which takes longer than all of these tests.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
# bitsandbytes looks for a kernel on the hub when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

"""Opens a checkpoint as a user would, and prints what transformers made of it."""

import json
import sys

from transformers import AutoModelForMaskedLM, AutoTokenizer

model, info = AutoModelForMaskedLM.from_pretrained(sys.argv[1], output_loading_info=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
report = {
    "missing": sorted(info.pop("missing_keys")),
    "other_problems": [str(problem) for problems in info.values() for problem in problems],
    "ids": tokenizer("MK<mask>AY")["input_ids"],
    "frequency": next((buffer[1].item() for name, buffer in model.named_buffers() if name.endswith("inv_freq")), None),
    "longest": len(tokenizer("A" * 2000, truncation=True)["input_ids"]),
    "dropout": model.esm.encoder.layer[0].output.dropout.p,
}
print(json.dumps(report))

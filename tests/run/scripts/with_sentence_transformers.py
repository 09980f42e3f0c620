"""A cached loss, which runs forward and backward passes inside the backward pass."""

import sentence_transformers as st
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
pairs = [{"anchor": f"What is twice {n}?", "positive": f"It is {2 * n}."} for n in range(64)]
arguments = st.SentenceTransformerTrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, report_to=[]
)
loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()

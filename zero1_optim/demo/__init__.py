"""``python -m zero1_optim demo``: one model, trained with ShardedAdamW and with DDP plus AdamW."""

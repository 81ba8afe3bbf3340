"""The paper's pre-training: members with diverse invariances, from one backbone."""

"""The router's decisions, as pure code: no Ray, torch, asyncio or clock."""

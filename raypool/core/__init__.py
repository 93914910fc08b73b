"""Policy, as pure code: no Ray, torch, asyncio or clock."""

"""Other libraries' names and conventions, translated. Nothing outside this package knows them.

torchdiffeq  odeint and its relatives
conventions  where torchdiffeq's behaviour differs from that of `solve`
old_pickles  private names that older files hold
torch_aca    the names of torch_ACA
"""

# The best small encoder for your images: it starts from public weights and learns from a teacher, both downloaded.
# The rest is derived as in auto. -a, --init-from and --teacher override the choices.
auto: true
adapt: true

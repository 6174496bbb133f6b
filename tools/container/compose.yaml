# One device. Put config.toml in ./config, and see docs/deployment.md.
services:
  duplexrt:
    image: ${DUPLEXRT_IMAGE:-duplexrt}
    runtime: ${DUPLEXRT_RUNTIME:-runc} # `nvidia` on a Jetson or another GPU.
    restart: unless-stopped
    init: true
    devices:
      - /dev/snd
    group_add:
      - ${AUDIO_GID:-29} # The host's `audio` group, which owns /dev/snd.
      - ${RENDER_GID:-104} # The host's `render` group, without which CUDA on a Jetson works only as root.
    volumes:
      - ./config:/config:ro
      - ./bundle:/bundle:ro
      - data:/data
    ulimits:
      core: 0 # A core dump would contain the last minute of audio.
    # Standard output is the conversation, which must not reach the container's log. Errors still do.
    entrypoint: ["sh", "-c", 'exec duplexrt "$$@" >/dev/null', "sh"]
    command: ["talk", "--config", "/config/config.toml", "--bundle", "/bundle"]

volumes:
  data:

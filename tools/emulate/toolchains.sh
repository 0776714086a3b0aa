# shellcheck shell=bash
# Installs cross compilers and emulators on first use, under $EMULATE_HOME. Needs Debian, root and micromamba.
export EMULATE_HOME=${EMULATE_HOME:-$HOME/.cache/eaves-emulate}
mkdir -p "$EMULATE_HOME"

debian() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# A release for which conda-forge has all of these standard libraries.
cross_rust() {
  local prefix=$EMULATE_HOME/rust packages=(
    rust{,-src}=1.94.0
    rust-std-{{x86_64,aarch64}-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}=1.94.0
    rust-std-wasm32-unknown-unknown=1.94.0
  )
  if ! grep -qsxF "${packages[*]}" "$prefix/packages"; then
    micromamba create -y -q -p "$prefix" -c conda-forge --no-deps "${packages[@]}"
    echo "${packages[*]}" >"$prefix/packages"
  fi
  export PATH=$prefix/bin:$PATH
}

# Compiles the standard library with the crate, which a stable cargo does only with RUSTC_BOOTSTRAP.
std_from_source() {
  cross_rust
  export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std
}

# For x86_64-pc-windows-gnu, of which conda-forge has no standard library.
windows_rust() {
  debian gcc-mingw-w64-x86-64-posix
  std_from_source
  export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_LINKER=x86_64-w64-mingw32-gcc-posix
}

# After this, `wine PROGRAM` works.
start_wine() {
  debian wine wine64 gcc-mingw-w64-x86-64-posix
  export WINEPREFIX=$EMULATE_HOME/wine WINEDEBUG=${WINEDEBUG:--all} LC_ALL=C.UTF-8
  local random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
  [ ! -f "$random" ] || return 0
  { WINEDLLOVERRIDES='mscoree,mshtml=' wineboot --init && winecfg -v win10; } >/dev/null 2>&1
  # Rust's standard library takes its random numbers from this library, which Wine 8 lacks.
  [ -f "$random" ] || x86_64-w64-mingw32-gcc-posix -shared -xc - -ladvapi32 -o "$random" <<'C'
unsigned char SystemFunction036(void *bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
C
}

# Bochs 3.0, the first with AMX, from Debian 13's source. It takes about two minutes to build.
bochs_from_source() {
  debian bochsbios vgabios cpio xorriso
  [ ! -x "$EMULATE_HOME/bochs" ] || return 0
  apt-get update -qq
  (
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial
    # shellcheck disable=SC2016
    echo "deb-src $(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1) trixie main" >sources.list
    apt=(apt-get -qq -o APT::Sandbox::User=root -o Dir::Etc::SourceParts=- -o Dir::Cache="$work"
      -o Dir::Etc::SourceList="$work/sources.list" -o Dir::State::Lists="$work/lists")
    "${apt[@]}" update
    "${apt[@]}" source --download-only bochs
    tar xf bochs_3.0*.orig.tar.xz --strip-components=1

    # Slips against Intel's manual: vcvtne2ps2bf16's second half, vdpbf16ps's address, and sttilecfg's encoding and fields.
    sed -i 's/(n) = convert_ne_fp32_to_bfloat16(op1.vmm32u(n/& - DWORD_ELEMENTS(len)/' cpu/avx/avx512_bf16.cc
    sed -i '/BX_IA_EVEX_VDPBF16PS_/s/OP_mVdq32/OP_mVps/' cpu/decoder/ia_opcodes_evex.def
    sed -i '/BX_IA_STTILECFG/s/ATTR_VEX_W1/ATTR_VEX_W0/' cpu/decoder/fetchdecode_opmap_avx.cc
    sed -i '/tilecfg.vmm16u(8+n) *=/s/\.rows/.bytes_per_row/; /tilecfg.vmmubyte(48+n) *=/s/\.bytes_per_row/.rows/' cpu/xsave.cc
    # Linux enables AMX only on a CPU that can trap its first use, which Bochs cannot. So here it is always on, and the
    # request for it is granted. Linux then does not save the tiles, so only one thread may use them.
    sed -i 's/op_flags & BX_PREPARE_AMX/false/' cpu/decoder/fetchdecode32.cc
    sed -i '/BX_DEBUG(("Execute SYSCALL/a if (RAX == 158 \&\& RDI == 0x1023) { RAX = 0; BX_NEXT_TRACE(i); }' cpu/proc_ctrl.cc

    { CXXFLAGS=-O2 ./configure --with-nogui --enable-{x86-64,cpu-level=6,avx,evex,amx,pci,cdrom,all-optimizations} \
      --disable-{docbook,readline} && make -j "$(nproc)" bochs; } >log 2>&1 || { tail -n 20 log >&2; exit 1; }
    mv bochs "$EMULATE_HOME/bochs"
  )
}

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

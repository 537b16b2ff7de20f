#!/usr/bin/env bash
# Downloads UniRef from UniProt (CC BY 4.0). If it stops, the same command goes on from there.
#
#     dev/download_uniref.sh [--out DIR] [--mirror URL] [--tries N] [--wait SECONDS] WHAT...
#
#   uniref50    uniref50.fasta.gz, a representative for each cluster
#   uniref90    uniref90.fasta.gz, the clusters' members
#   idmapping   idmapping_selected.tab.gz, which says what cluster a member is in
#
#   --out       the folder [data]
#   --mirror    the folder that holds uniref/ and knowledgebase/, such as
#               https://ftp.ebi.ac.uk/pub/databases/uniprot/current_release
#   --tries     give up after so many attempts in a row that gain nothing [10]
#   --wait      between attempts [15]
#
# A file gets its name only once it has the MD5 that UniProt publishes, and FILE.release beside it says which release
# it is. Clusters change from one release to the next, so a folder never gets files of two.
set -euo pipefail

mirror=https://ftp.uniprot.org/pub/databases/uniprot/current_release
out=data tries=10 pause=15
paths=() # on the server

say() { echo "download_uniref: $*" >&2; }
die() { say "$1" && exit "${2:-1}"; }
die_usage() { die "$1; see --help" 2; }

parse_flags() {
    while [ $# -gt 0 ]; do
        case "$1" in
        -h | --help) sed -n '2,/^set/s/^# \{0,1\}//p' "$0" && exit ;;
        --*=*) set -- "$1" "${1%%=*}" "${1#*=}" "${@:2}" ;;
        --out | --mirror | --tries | --wait)
            [ -n "${2:-}" ] || die_usage "$1 needs a value"
            case "$1" in
            --out) out=$2 ;;
            --mirror) mirror=${2%/} ;;
            --tries) tries=$2 ;;
            --wait) pause=$2 ;;
            esac
            shift
            ;;
        uniref50 | uniref90) paths+=("uniref/$1/$1.fasta.gz") ;;
        idmapping) paths+=(knowledgebase/idmapping/idmapping_selected.tab.gz) ;;
        *) die_usage "'$1' is unknown; give uniref50, uniref90 or idmapping" ;;
        esac
        shift
    done
    [[ $tries =~ ^[1-9][0-9]{0,8}$ && $pause =~ ^[0-9]+$ ]] || die_usage "--tries and --wait take whole numbers"
    [ ${#paths[@]} -gt 0 ] || die_usage "give uniref50, uniref90 or idmapping"
}

# A connection that has gone silent counts as broken.
fetch() { curl --fail --location --globoff --connect-timeout 30 --speed-limit 1 --speed-time 120 "$@"; }

size_of() { if [ -e "$1" ]; then wc -c <"$1"; else echo 0; fi; }
has_md5() { [ "$(md5sum <"$1")" = "$2  -" ]; }

# Each folder on the server has a RELEASE.metalink, with the release and every file's size and MD5:
#     <version>2024_01</version> ... <file name="NAME"> <size>3101</size> ... <hash type="md5">5845...</hash>
# Prints "release size md5" for a path, or fails.
look_up() {
    fetch --silent --show-error --max-time 120 --url "$mirror/${1%/*}/RELEASE.metalink" |
        awk -v RS='<' -F'>' -v name="${1##*/}" '
            { gsub(/[ \t\r\n]/, "", $2) }
            $1 == "version" && !release { release = $2 }
            $1 ~ /^file / { ours = index($1, "name=\"" name "\"") }
            ours && $1 == "size" { size = $2 }
            ours && $1 == "hash type=\"md5\"" { md5 = tolower($2) }
            END { print release, size, md5 }' |
        grep -Ex '[0-9A-Za-z_.-]+ [1-9][0-9]{0,15} [0-9a-f]{32}'
}

# True if the file is here and whole, which takes no server.
is_finished() {
    local file=$out/${1##*/} release md5
    [ -e "$file" ] && [ -s "$file.release" ] || return 1
    read -r release _ md5 <"$file.release"
    say "checking $file, of release $release"
    has_md5 "$file" "$md5" || die "$file has changed since it was downloaded; remove it, and run this again"
}

require_release() {
    local note release
    for note in "$out"/*.gz.release; do
        [[ -e ${note%.release} && -s $note ]] || continue
        read -r release _ <"$note"
        [ "$release" = "$1" ] ||
            die "${note%.release} is of release $release, but the server has $1; download all anew into another --out"
    done
}

# A download takes hours, and a new release replaces the files under the same names.
require_unchanged() {
    local now
    now=$(look_up "$1") || return 0 # a server that is down proves nothing
    [ "$now" = "$2" ] || die "the server has replaced ${1##*/} of release ${2%% *} meanwhile; run this again"
}

# Fills a partial file up to its size.
transfer() {
    local path=$1 listed=$2 partial=$3 size=$4 failures=0 most status meter=(--silent --show-error)
    [ ! -t 2 ] || meter=()
    most=$(size_of "$partial")
    while [ "$(size_of "$partial")" -lt "$size" ]; do
        status=0
        fetch "${meter[@]}" --continue-at - --output "$partial" --url "$mirror/$path" || status=$?
        [ $status != 23 ] || die "cannot write $partial; make room, and run this again"
        [ "$(size_of "$partial")" -lt "$size" ] || break
        if [ $status = 33 ]; then
            say "this server cannot resume, so ${path##*/} starts over"
            rm "$partial"
        elif [ "$(size_of "$partial")" -gt "$most" ]; then
            most=$(size_of "$partial") failures=0
        elif [ $((++failures)) -ge "$tries" ]; then
            die "$mirror/$path: stuck at byte $most of $size; run this again to resume, perhaps with --mirror"
        fi
        sleep "$pause"
        require_unchanged "$path" "$listed"
    done
}

# The partial file has the MD5 in its name, so that it is never continued with another release's bytes.
download() {
    local path=$1 listed=$2 file=$out/${1##*/} release size md5 partial
    read -r release size md5 <<<"$listed"
    partial=$file.$md5.partial
    if [ -e "$file" ]; then
        has_md5 "$file" "$md5" || die "$file is not that of release $release; move it away, or give another --out"
        echo "$listed" >"$file.release"
        return
    fi
    say "$file: release $release, $((size / 1000000)) MB, of which $(($(size_of "$partial") / 1000000)) are here"
    transfer "$path" "$listed" "$partial" "$size"
    if ! has_md5 "$partial" "$md5"; then
        rm "$partial"
        require_unchanged "$path" "$listed"
        die "$mirror/$path arrived with the wrong checksum, and is discarded; run this again, perhaps with --mirror"
    fi
    echo "$listed" >"$file.release"
    mv "$partial" "$file"
    rm -f "$file".*.partial
}

# On a network file system the lock may do nothing. The checksum still holds.
take_folder() {
    local status=0
    { mkdir -p "$out" && touch "$out/.download.lock"; } 2>/dev/null || die "cannot write in $out; give another --out"
    exec 9>"$out/.download.lock"
    flock --nonblock --conflict-exit-code 75 9 2>/dev/null || status=$?
    [ $status != 75 ] || die "another download is writing in $out; wait for it"
}

main() {
    local path missing=() listings=() listed i
    parse_flags "$@"
    command -v curl >/dev/null || die "this needs curl; on Debian: apt install curl"
    command -v md5sum >/dev/null || die "this needs md5sum, of GNU coreutils"
    take_folder
    for path in "${paths[@]}"; do
        is_finished "$path" && continue
        listed=$(look_up "$path") ||
            die "$mirror/${path%/*}/RELEASE.metalink gives no checksum of ${path##*/}; check the network, or --mirror"
        missing+=("$path") listings+=("$listed")
        [ "${listed%% *}" = "${listings[0]%% *}" ] ||
            die "the server is between releases ${listings[0]%% *} and ${listed%% *}; try later, or another --mirror"
        require_release "${listed%% *}"
    done
    for i in "${!missing[@]}"; do
        [ "$i" = 0 ] || require_unchanged "${missing[i]}" "${listings[i]}"
        download "${missing[i]}" "${listings[i]}"
    done
    for path in "${paths[@]}"; do echo "$out/${path##*/}"; done
}

main "$@"

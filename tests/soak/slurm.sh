#!/bin/sh
# Stands in for Slurm's programs. Its folder holds what the controller knows.
cd "${0%/*}" || exit
fail() { echo "$1" >&2; exit 1; }
[ "$1" = listpids ] && fail "No job steps exist on this node."
[ -e down ] && fail "error: Unable to contact slurm controller"
read -r reason <drain
case "${0##*/} $*" in
  "scontrol show job"*) cat "records/$4" 2>/dev/null || fail "error: Invalid job id specified" ;;
  "scontrol update"*State=DRAIN*) text=${4#Reason=\"}; echo "${text%\"}" >"drain.$$"; mv "drain.$$" drain ;;
  "scontrol update"*State=UNDRAIN*) echo >"drain.$$"; mv "drain.$$" drain ;;
  scontrol*"show node"*)
    printf 'NodeName=gpu1\n   Gres=gpu:2\n   State=MIXED%s\n' "${reason:++DRAIN}"
    [ -z "$reason" ] || echo "   Reason=$reason" ;;
  sinfo*) echo "mixed${reason:++drain}|${reason:-none}" ;;
  squeue*"%A %S %e") cat ended ;;
  squeue*) cat running ;;
  sacct*) ;;
  *) fail "the soak does not know this call" ;;
esac

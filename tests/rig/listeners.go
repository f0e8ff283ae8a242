package rig

import (
	"fmt"
	"slices"

	"github.com/prometheus/procfs"
)

// listening is a TCP socket's state in /proc.
const listening = 0x0a

// listensTwice reports whether a process has two listeners on one address.
// Without /proc it cannot tell, and reports false.
func listensTwice(pid int) bool {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return false
	}
	proc, err := fs.Proc(pid)
	if err != nil {
		return false
	}
	open, _ := proc.FileDescriptorTargets()
	sockets, _ := fs.NetTCP() //nolint:staticcheck // Netlink would be faster, and another dependency.
	inodes := map[string]uint64{}
	for _, s := range sockets {
		if s.St != listening || !slices.Contains(open, fmt.Sprintf("socket:[%d]", s.Inode)) {
			continue
		}
		addr := fmt.Sprint(s.LocalAddr, " ", s.LocalPort)
		if other, seen := inodes[addr]; seen && other != s.Inode {
			return true
		}
		inodes[addr] = s.Inode
	}
	return false
}

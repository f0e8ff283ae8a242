package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// releasedCommit is the release that every later one stays compatible with.
const releasedCommit = "afa82d4"

// errNoHistory is why a shallow clone, or a copy without .git, cannot build that.
var errNoHistory = errors.New("the checkout's git history does not reach the released commit " + releasedCommit)

// buildReleased builds that commit's Caddy, once for each machine.
func buildReleased() (path string, err error) {
	root, err := findRoot()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cacheDir(), releasedCommit)
	path = filepath.Join(dir, "caddy")
	lock, err := lockFile(path+".lock", syscall.LOCK_EX)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}

	if exec.Command("git", "-C", root, "cat-file", "-e", releasedCommit).Run() != nil {
		return "", errNoHistory
	}
	source := filepath.Join(dir, "source")
	defer func() { err = errors.Join(err, os.RemoveAll(source)) }()
	for _, argv := range [][]string{
		{"git", "clone", "--quiet", "--shared", "--no-checkout", root, source},
		{"git", "-C", source, "checkout", "--quiet", releasedCommit},
		{"go", "-C", source, "build", "-o", path, "./xcaddy"},
	} {
		if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return "", fmt.Errorf("%s: %w\n%s", argv[0], err, out)
		}
	}
	return path, nil
}

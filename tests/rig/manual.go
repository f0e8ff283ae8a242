package rig

import (
	"os/exec"
	"strings"
	"testing"
)

// ReleasedFiles returns the text of the files under paths, as the released commit has them. It
// skips the test in a checkout whose history does not reach that far.
func ReleasedFiles(tb testing.TB, paths ...string) map[string]string {
	tb.Helper()
	git := func(args ...string) (string, error) {
		out, err := exec.Command("git", append([]string{"-C", Root(tb)}, args...)...).Output()
		return string(out), err
	}
	if _, err := git("cat-file", "-e", releasedCommit); err != nil {
		tb.Skip(errNoHistory)
	}
	names, err := git(append([]string{"ls-tree", "-r", "--name-only", releasedCommit, "--"}, paths...)...)
	if err != nil {
		tb.Fatalf("listing the released files: %v", err)
	}
	files := map[string]string{}
	for name := range strings.FieldsSeq(names) {
		files[name], err = git("show", releasedCommit+":"+name)
		if err != nil {
			tb.Fatalf("reading the released %s: %v", name, err)
		}
	}
	return files
}

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const profileTimeout = 30 * time.Second

// profileCPU profiles the proxy until ctx ends. The admin API wants a duration
// in advance, so a phase becomes a series of short files, which "go tool pprof"
// merges when it is given them all.
func (t *trial) profileCPU(ctx context.Context, phase string) {
	for i := 0; t.profiling() && ctx.Err() == nil; i++ {
		if err := t.saveProfile("profile?seconds=2", fmt.Sprintf("%s-cpu-%03d", phase, i)); err != nil {
			t.Logf("CPU profile: %v", err)
			return
		}
	}
}

func (t *trial) profileHeap(phase string) {
	if !t.profiling() {
		return
	}
	if err := t.saveProfile("heap?gc=1", phase+"-heap"); err != nil {
		t.Logf("heap profile: %v", err)
	}
}

func (t *trial) profiling() bool {
	return t.ProfileDir != "" && t.proxy != nil && t.proxy.Running()
}

func (t *trial) saveProfile(query, name string) error {
	// The profile of a phase that hit its cap is the most wanted one.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), profileTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+t.proxy.Admin+"/debug/pprof/"+query, nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	body, err := io.ReadAll(resp.Body)
	if err := errors.Join(err, resp.Body.Close()); err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", resp.Status, body)
	}
	if err := os.MkdirAll(t.ProfileDir, 0o755); err != nil {
		return err
	}
	scenario, _, _ := strings.Cut(t.label, "/")
	file := scenario + "-" + strings.ReplaceAll(name, " ", "-") + ".pprof"
	return os.WriteFile(filepath.Join(t.ProfileDir, file), body, 0o644)
}

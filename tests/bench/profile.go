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

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const profileTimeout = 30 * time.Second

// caddy returns the proxy's program. A profiled run takes the build that records
// contention for locks, unless the environment names a program.
func (t *trial) caddy() string {
	if t.isReleased {
		return rig.Binary(t, "released")
	}
	if t.ProfileDir != "" && os.Getenv("CADDY_ETCD_TEST_CADDY") == "" {
		return rig.Binary(t, "benchcaddy")
	}
	return rig.Binary(t, "caddy")
}

// profileDuring takes one kind of profile until ctx ends. The admin API wants a
// duration in advance, so a phase becomes a series of short files, which
// "go tool pprof" merges when it is given them all.
func (t *trial) profileDuring(ctx context.Context, kind, name string) {
	for i := 0; t.profiling() && ctx.Err() == nil; i++ {
		if err := t.saveProfile(kind+"?seconds=2", fmt.Sprintf("%s-%03d", name, i)); err != nil {
			t.Logf("profile %s: %v", name, err)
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
	return t.ProfileDir != "" && !t.isReleased && t.proxy != nil && t.proxy.Running()
}

func (t *trial) saveProfile(query, name string) error {
	// The profile of a phase that hit its cap is the most wanted one.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), profileTimeout)
	defer cancel()
	body, err := fetchProfile(ctx, t.proxy.Admin, query)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(t.ProfileDir, 0o755); err != nil {
		return err
	}
	scenario, _, _ := strings.Cut(t.label, "/")
	file := scenario + "-" + strings.ReplaceAll(name, " ", "-") + ".pprof"
	return os.WriteFile(filepath.Join(t.ProfileDir, file), body, 0o644)
}

func fetchProfile(ctx context.Context, addr, query string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/debug/pprof/"+query, nil)
	if err != nil {
		return nil, err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(resp.Body)
	if err := errors.Join(err, resp.Body.Close()); err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", resp.Status, body)
	}
	return body, nil
}

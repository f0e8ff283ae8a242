//go:build interop

package interop

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const browserTimeout = time.Minute

// A browser is one tab of a headless Chromium, driven over the DevTools pipe.
// It is for one goroutine.
type browser struct {
	commands *os.File
	replies  *os.File
	reader   *bufio.Reader
	lastID   int
	// session is empty until the tab is attached.
	session string
}

// openPage returns once the page at url has been parsed.
func openPage(t *testing.T, url string) *browser {
	t.Helper()
	b := startBrowser(t)
	var tab struct{ TargetID, SessionID, ErrorText string }
	b.call(t, "Target.createTarget", map[string]any{"url": "about:blank"}, &tab)
	b.call(t, "Target.attachToTarget", map[string]any{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	b.call(t, "Page.navigate", map[string]any{"url": url}, &tab)
	require.Empty(t, tab.ErrorText, "opening %s", url)
	rig.Eventually(t, "the page to load", func() bool {
		return b.eval(t, `location.href != "about:blank" && document.readyState != "loading"`) == "true"
	})
	return b
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	cmd := exec.Command(program(t, "chromium"), "--headless", "--remote-debugging-pipe", "--window-size=1000,1100",
		"--disable-gpu", "--disable-quic", "--disable-dev-shm-usage", "--no-first-run", "--no-proxy-server",
		"--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox")
	}
	profile, err := os.MkdirTemp("", "chromium")
	require.NoError(t, err)
	t.Cleanup(func() {
		// Chromium's children can write for a moment after it has gone.
		rig.Eventually(t, "the profile to be removed", func() bool { return os.RemoveAll(profile) == nil })
	})
	cmd.Args = append(cmd.Args, "--user-data-dir="+profile)
	cmd.Env = append(os.Environ(), "TMPDIR="+profile)

	theirCommands, commands, err := os.Pipe()
	require.NoError(t, err)
	replies, theirReplies, err := os.Pipe()
	require.NoError(t, err)
	cmd.ExtraFiles = []*os.File{theirCommands, theirReplies}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		// The group may be gone already, and a killed process has no clean status.
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		require.NoError(t, commands.Close())
		require.NoError(t, replies.Close())
	})
	require.NoError(t, theirCommands.Close())
	require.NoError(t, theirReplies.Close())
	return &browser{commands: commands, replies: replies, reader: bufio.NewReader(replies)}
}

// call skips the events that come before its reply.
func (b *browser) call(t *testing.T, method string, params map[string]any, result any) {
	t.Helper()
	b.lastID++
	command, err := json.Marshal(struct {
		ID      int            `json:"id"`
		Session string         `json:"sessionId,omitempty"`
		Method  string         `json:"method"`
		Params  map[string]any `json:"params"`
	}{b.lastID, b.session, method, params})
	require.NoError(t, err)
	_, err = b.commands.Write(append(command, 0))
	require.NoError(t, err, method)
	require.NoError(t, b.replies.SetReadDeadline(time.Now().Add(browserTimeout)))
	for {
		message, err := b.reader.ReadBytes(0)
		require.NoError(t, err, "waiting for Chromium to answer %s", method)
		var reply struct {
			ID            int
			Result, Error json.RawMessage
		}
		require.NoError(t, json.Unmarshal(message[:len(message)-1], &reply))
		if reply.ID == b.lastID {
			require.Empty(t, string(reply.Error), method)
			require.NoError(t, json.Unmarshal(reply.Result, result))
			return
		}
	}
}

// eval returns the value of js, awaited if it is a promise: a string as it is,
// undefined as "", and anything else as JSON. An exception fails the test.
func (b *browser) eval(t *testing.T, js string) string {
	t.Helper()
	var reply struct {
		Result           struct{ Value json.RawMessage }
		ExceptionDetails json.RawMessage
	}
	b.call(t, "Runtime.evaluate", map[string]any{"expression": js, "returnByValue": true, "awaitPromise": true}, &reply)
	require.Empty(t, string(reply.ExceptionDetails), js)
	var text *string
	if json.Unmarshal(reply.Result.Value, &text) == nil && text != nil {
		return *text
	}
	return string(reply.Result.Value)
}

// screenshot writes the window to path, as a PNG.
func (b *browser) screenshot(t *testing.T, path string) {
	t.Helper()
	var image struct{ Data []byte }
	b.call(t, "Page.captureScreenshot", map[string]any{"format": "png"}, &image)
	require.NoError(t, os.WriteFile(path, image.Data, 0o600))
}

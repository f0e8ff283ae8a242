//go:build interop

package interop

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const browserTimeout = time.Minute

// A browser is one tab of a headless Chromium, driven over the DevTools pipe.
// All tabs of one Chromium are for one goroutine.
type browser struct {
	*devTools
	// session is empty until the tab is attached.
	session string
}

type devTools struct {
	commands *os.File
	replies  *os.File
	reader   *bufio.Reader
	lastID   int
}

// openPage returns once the page at url has been parsed.
func openPage(t *testing.T, url string) *browser {
	t.Helper()
	return startBrowser(t).openWindow(t, url)
}

// openWindow is openPage in another window of the same Chromium.
func (b *browser) openWindow(t *testing.T, url string) *browser {
	t.Helper()
	b = &browser{devTools: b.devTools}
	var tab struct{ TargetID, SessionID string }
	b.call(t, "Target.createTarget", map[string]any{"url": "about:blank", "newWindow": true}, &tab)
	b.call(t, "Target.attachToTarget", map[string]any{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	b.load(t, url)
	return b
}

// load needs a url that differs from the page's in more than its fragment.
func (b *browser) load(t *testing.T, url string) {
	t.Helper()
	b.leave(t, func() {
		var navigation struct{ ErrorText string }
		b.call(t, "Page.navigate", map[string]any{"url": url}, &navigation)
		require.Empty(t, navigation.ErrorText, "opening %s", url)
	})
}

// leave calls navigate, and returns once another document has been parsed.
func (b *browser) leave(t *testing.T, navigate func()) {
	t.Helper()
	b.eval(t, "window.left = true")
	navigate()
	b.awaitDocument(t, `!window.left && document.readyState != "loading"`)
}

// awaitDocument is await during a navigation.
func (b *browser) awaitDocument(t *testing.T, js string) {
	t.Helper()
	rig.Eventually(t, "the page to load", func() bool {
		// Chromium fails an evaluation that the change of documents overtakes.
		var reply struct{ Result struct{ Value bool } }
		return b.try(t, "Runtime.evaluate", map[string]any{"expression": js}, &reply) == "" && reply.Result.Value
	})
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	cmd := exec.Command(program(t, "chromium"), "--headless", "--remote-debugging-pipe", "--window-size=1000,1100",
		"--disable-gpu", "--disable-quic", "--disable-dev-shm-usage", "--no-first-run", "--no-proxy-server",
		"--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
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
	return &browser{devTools: &devTools{commands: commands, replies: replies, reader: bufio.NewReader(replies)}}
}

func (b *browser) call(t *testing.T, method string, params map[string]any, result any) {
	t.Helper()
	require.Empty(t, b.try(t, method, params, result), method)
}

// try returns Chromium's error, if any. It skips the events that come before its reply.
func (b *browser) try(t *testing.T, method string, params map[string]any, result any) (failure string) {
	t.Helper()
	b.lastID++
	command, err := json.Marshal(struct {
		ID      int            `json:"id"`
		Session string         `json:"sessionId,omitempty"`
		Method  string         `json:"method"`
		Params  map[string]any `json:"params,omitempty"`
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
			if reply.Error == nil {
				require.NoError(t, json.Unmarshal(reply.Result, result))
			}
			return string(reply.Error)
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

// await waits until js is true.
func (b *browser) await(t *testing.T, js string) {
	t.Helper()
	rig.Eventually(t, js, func() bool { return b.eval(t, js) == "true" })
}

// shows waits until the elements that match selector have these texts, and no others.
func (b *browser) shows(t *testing.T, selector string, want ...string) {
	t.Helper()
	var got []string
	shown := false
	defer func() {
		if !shown {
			t.Logf("%s is %q, in the page:\n%s", selector, got, b.eval(t, "document.body.innerText"))
		}
	}()
	js := fmt.Sprintf(`[...document.querySelectorAll(%q)].map(e => e.textContent)`, selector)
	rig.Eventually(t, fmt.Sprintf("%s to be %q", selector, want), func() bool {
		require.NoError(t, json.Unmarshal([]byte(b.eval(t, js)), &got))
		return slices.Equal(want, got)
	})
	shown = true
}

// focus waits for an element that matches selector and whose text holds text, and gives it the focus.
func (b *browser) focus(t *testing.T, selector, text string) {
	t.Helper()
	b.await(t, fmt.Sprintf(`{
		const found = [...document.querySelectorAll(%q)].find(e => e.textContent.includes(%q));
		found?.focus();
		found === document.activeElement;
	}`, selector, text))
}

// activate is focus and Enter, so whatever it works on can be used without a mouse.
func (b *browser) activate(t *testing.T, selector, text string) {
	t.Helper()
	b.focus(t, selector, text)
	b.enter(t)
}

func (b *browser) enter(t *testing.T) {
	t.Helper()
	for _, kind := range []string{"keyDown", "keyUp"} {
		b.call(t, "Input.dispatchKeyEvent", map[string]any{"type": kind, "key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r"}, new(struct{}))
	}
}

// fill types text over what a field holds.
func (b *browser) fill(t *testing.T, selector, text string) {
	t.Helper()
	b.focus(t, selector, "")
	b.eval(t, "document.activeElement.select()")
	b.call(t, "Input.insertText", map[string]any{"text": text}, new(struct{}))
}

func (b *browser) resize(t *testing.T, width, height int) {
	t.Helper()
	b.call(t, "Emulation.setDeviceMetricsOverride", map[string]any{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}, new(struct{}))
}

// screenshot writes the window to path, as a PNG.
func (b *browser) screenshot(t *testing.T, path string) {
	t.Helper()
	var image struct{ Data []byte }
	b.call(t, "Page.captureScreenshot", map[string]any{"format": "png"}, &image)
	require.NoError(t, os.WriteFile(path, image.Data, 0o600))
}

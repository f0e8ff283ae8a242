package member

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
)

func TestADirectoryInUseIsRefusedAtOnce(t *testing.T) {
	path := t.TempDir()
	first, err := OpenDir(path)
	require.NoError(t, err)
	_, err = OpenDir(path)
	require.ErrorContains(t, err, "in use")
	require.NoError(t, first.Close())

	again, err := OpenDir(path)
	require.NoError(t, err)
	require.Equal(t, 1, again.State.Format)
	require.NoError(t, again.Close())
}

func TestALaterFormatIsRefusedAndLeftAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), stateFile)
	require.NoError(t, os.WriteFile(path, []byte(`{"format":2}`), 0o600))
	_, err := OpenDir(filepath.Dir(path))
	require.ErrorContains(t, err, "format 2")
	kept, err := os.ReadFile(path)
	require.NoError(t, err)
	require.JSONEq(t, `{"format":2}`, string(kept))
}

func TestCorruptDataIsAnErrorAndNotAnExit(t *testing.T) {
	path := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(path, "member", "snap"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(path, "member", "snap", "db"), []byte("not a database"), 0o600))
	dir, err := OpenDir(path)
	require.NoError(t, err)
	_, err = Start(t.Context(), dir, Config{Name: "only"}, Bootstrap{}, zap.NewNop())
	require.ErrorContains(t, err, "failed to open database")
	require.NoError(t, dir.Close())
}

package contain

import (
	"context"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
)

func TestEachWayOfStartingAGoroutineContainsItsPanic(t *testing.T) {
	ended, end := context.WithCancel(t.Context())
	end()
	for name, start := range map[string]func(func()){
		"Go":     Go,
		"After":  func(f func()) { After(0, f) },
		"OnDone": func(f func()) { OnDone(ended, f) },
		"Group":  func(f func()) { var g Group; g.Go(f); g.Wait() },
		"Func":   func(f func()) { require.ErrorIs(t, Func(func() error { f(); return nil })(), ErrPanic) },
	} {
		logged := make(chan struct{})
		core, logs := observer.New(zap.ErrorLevel)
		SetLog(zap.New(core, zap.Hooks(func(zapcore.Entry) error { close(logged); return nil })))
		start(func() { panic("a secret key") })
		<-logged
		require.Equal(t, "a secret key", logs.All()[0].ContextMap()["panic"], name)
		require.Contains(t, logs.All()[0].ContextMap()["stack"], "contain_test.go", name)
	}
}

func TestOnlyAnEssentialPanicIsAFaultAndOnlyOfItsScope(t *testing.T) {
	SetLog(zap.NewNop())
	var own, other Scope
	var running Group
	running.Go(func() { panic("in a call") })
	running.Essential(other.Context(t.Context()), func(context.Context) {})
	running.Essential(t.Context(), func(context.Context) { panic("in no scope") })
	running.Essential(own.Context(t.Context()), func(context.Context) { panic("a secret key") })
	running.Wait()
	require.ErrorContains(t, own.Fault(), "restart Caddy")
	require.NotContains(t, own.Fault().Error(), "secret")
	require.NoError(t, other.Fault())
}

func TestThePluginStartsGoroutinesOnlyThroughThisPackage(t *testing.T) {
	files, checked := token.NewFileSet(), 0
	require.NoError(t, filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "tests" || entry.Name() == "contain"):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		checked++
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.GoStmt:
				t.Errorf("%s: use contain.Go", files.Position(node.Pos()))
			case *ast.SelectorExpr:
				if name := node.Sel.Name; name == "AfterFunc" || name == "WaitGroup" {
					t.Errorf("%s: use package contain in place of %s", files.Position(node.Pos()), name)
				}
			}
		}
		return nil
	}))
	require.Positive(t, checked)
}

"""Weka's M5P as a contestant. It needs a JDK, and Weka's jar at $WEKA_JAR or Debian's place."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.external import Session

PROGRAM = """
import java.io.*;
import weka.classifiers.trees.M5P;
import weka.core.Instances;

public class Session {
  public static void main(String[] arguments) throws Exception {
    Instances all = new Instances(new BufferedReader(new FileReader("data.arff")));
    double[] folds = all.attributeToDoubleArray(0);
    all.deleteAttributeAt(0);
    all.setClassIndex(0);
    System.out.println("ready");
    BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
    while (requests.readLine() != null) {
      double[] predictions = new double[folds.length];
      for (int fold = 0; ; fold++) {
        Instances train = new Instances(all, folds.length);
        for (int i = 0; i < folds.length; i++) if (folds[i] != fold) train.add(all.instance(i));
        if (train.numInstances() == folds.length) break;
        M5P model = new M5P();
        model.buildClassifier(train);
        for (int i = 0; i < folds.length; i++)
          if (folds[i] == fold) predictions[i] = model.classifyInstance(all.instance(i));
      }
      StringBuilder reply = new StringBuilder();
      for (int i = 0; i < folds.length; i++) if (folds[i] >= 0) reply.append(predictions[i] + " ");
      System.out.println(reply);
    }
  }
}
"""


def write_arff(path: Path, columns: list[np.ndarray]) -> None:
    header, cells = ["@relation data"], []
    for j, column in enumerate(columns):
        kind = "numeric"
        if column.dtype.kind not in "iuf":
            levels, column = np.unique(column, return_inverse=True)
            kind = "{" + ",".join(map(str, range(len(levels)))) + "}"
        header.append(f"@attribute v{j} {kind}")
        cells.append(map(str, column.tolist()))
    path.write_text("\n".join([*header, "@data", *map(",".join, zip(*cells, strict=True))]))


class WekaSession(Session):
    """A Java process that holds the data, and returns M5P's held-out predictions when called.

    `data` has the response first. Rows of fold -1 are never held out.
    """

    def __init__(self, data: Mapping[str, np.ndarray], folds: np.ndarray):
        jar = os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar")
        if not (shutil.which("javac") and Path(jar).exists()):
            raise ModuleNotFoundError("Weka or a JDK is not installed")
        with TemporaryDirectory() as folder:
            write_arff(Path(folder, "data.arff"), [folds, *(np.asarray(data[c]) for c in data)])
            Path(folder, "Session.java").write_text(PROGRAM)
            super().__init__(
                ["java", "-Xss64m", "-cp", Path(jar).resolve(), "Session.java"], folder
            )

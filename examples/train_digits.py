"""Trains on scikit-learn's digits with one label spoiled. Keel names it, and training goes on.

The loop is plain PyTorch. Under "skip" no step is left out, so the ranks of a DDP job would stay in
step; catching an error to `continue` would leave the others waiting.

The data is the UCI handwritten digits (Alpaydin and Kaynak).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import keel


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(digits)
    y[700] = 10
    training = TensorDataset(x[:1500], y[:1500])
    print(keel.validate_dataset(training, 10).message)

    model = torch.nn.Linear(64, 10, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(5):
        with keel.checked("skip"):
            for inputs, labels in DataLoader(training, 64, shuffle=True):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
                optimizer.step()
        for error in keel.faults():
            print(f"epoch {epoch} skipped sample {error.samples[0]}, at {error.call_site}")
    accuracy = (model(x[1500:].to(device)).argmax(1).cpu() == y[1500:]).float().mean()
    print(f"accuracy on held-out digits: {accuracy:.0%}")


if __name__ == "__main__":
    main()
